<?php

require __DIR__ . '/../../queued/php/queued.php';
require __DIR__ . '/app.php';

$job = new Job(connect());
Queued\serve(fn () => $job);
