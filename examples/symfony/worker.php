<?php
// The command of every job. The processor starts it once in each worker, and keeps it running.

require __DIR__ . '/queued.php';
$container = require __DIR__ . '/container.php';

Queued\serve(
    fn (string $model) => $container->get($model),
    after: fn () => $container->get('services_resetter')->reset(),
);
