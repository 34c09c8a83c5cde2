<?php
// The command of both services. The processor starts it once for each step of a task.

require __DIR__ . '/queued.php';
require __DIR__ . '/src/Label.php';
require __DIR__ . '/src/Shipment.php';

Queued\run(); // builds the class that the task's model names
