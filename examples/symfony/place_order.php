<?php
// Usage: php place_order.php ITEM...
// Stores an order together with the task that ships it, and prints the task's id.

require __DIR__ . '/queued.php';
$container = require __DIR__ . '/container.php';

try {
    echo $container->get(App\Checkout::class)->place(array_slice($argv, 1)), "\n";
} catch (InvalidArgumentException $error) {
    fwrite(STDERR, "{$error->getMessage()}\n");
    exit(2);
}
