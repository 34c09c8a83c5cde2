<?php
// Usage: php place_order.php ITEM
// Stores an order together with the task for its label, and prints the task's id.

$pdo = new PDO(getenv('PDO_DSN') ?: 'sqlite:' . __DIR__ . '/shop.db');
$pdo->exec('CREATE TABLE IF NOT EXISTS orders (reference TEXT PRIMARY KEY, item TEXT NOT NULL)');

function enqueue(PDO $pdo, string $model, array $payload, string $category): int
{
    $insert = $pdo->prepare(
        'INSERT INTO queue (model, run_category, payload) VALUES (?, ?, ?) RETURNING id'
    );
    $insert->execute([$model, $category, json_encode($payload, JSON_THROW_ON_ERROR)]);
    return $insert->fetchColumn();
}

$item = $argv[1] ?? '';
$reference = bin2hex(random_bytes(4));

$pdo->beginTransaction();
$pdo->prepare('INSERT INTO orders VALUES (?, ?)')->execute([$reference, $item]);
$taskId = enqueue($pdo, 'App\Service\Label', compact('reference', 'item'), "order:$reference");
if ($item === '') {
    $pdo->rollBack(); // undoes the order and the task
    fwrite(STDERR, "An order needs an item: php place_order.php ITEM\n");
    exit(2);
}
$pdo->commit();

echo $taskId, "\n";
