<?php

namespace App;

use Doctrine\DBAL\Connection;
use Queued\Queue;

final class Checkout
{
    public function __construct(private Connection $db, private Queue $queue)
    {
    }

    /** Store an order together with the task that ships it, and return that task's id. */
    public function place(array $items): int
    {
        $this->db->executeStatement(
            'CREATE TABLE IF NOT EXISTS orders (reference CHAR(8) PRIMARY KEY, items TEXT NOT NULL, tracking TEXT)'
        );
        $reference = bin2hex(random_bytes(4));

        return $this->db->transactional(function () use ($reference, $items): int {
            $this->db->insert('orders', ['reference' => $reference, 'items' => json_encode($items)]);
            $taskId = $this->queue->add(Job\Ship::class, compact('reference', 'items'), "order:$reference");
            if (!$items) {
                throw new \InvalidArgumentException('An order needs an item.'); // undoes both
            }
            return $taskId;
        });
    }
}
