<?php
// Usage: php place_order.php ITEM...
// Stores an order together with the task that ships it, and prints the task's id.

require __DIR__ . '/queued.php';

$pdo = new PDO(getenv('PDO_DSN') ?: 'sqlite:' . __DIR__ . '/shop.db');
$pdo->exec('CREATE TABLE IF NOT EXISTS orders (reference CHAR(8) PRIMARY KEY, items TEXT NOT NULL)');

$items = array_slice($argv, 1);
$reference = bin2hex(random_bytes(4));

$queue = new Queued\Queue($pdo);
$pdo->beginTransaction();
$pdo->prepare('INSERT INTO orders VALUES (?, ?)')->execute([$reference, json_encode($items)]);
$taskId = $queue->add('App\Shipment', compact('reference', 'items'), run_category: "order:$reference");

if (!$items) {
    $pdo->rollBack(); // undoes the order and the task
    fwrite(STDERR, "An order needs an item: php place_order.php ITEM...\n");
    exit(2);
}
$pdo->commit();

echo $taskId, "\n";
