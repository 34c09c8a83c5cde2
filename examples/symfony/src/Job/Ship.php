<?php

namespace App\Job;

use App\Carrier;
use Doctrine\DBAL\Connection;
use Queued\Task;

final class Ship
{
    public function __construct(private Carrier $carrier, private Connection $db)
    {
    }

    public function run(Task $task): array
    {
        $reference = $task->payload['reference'];
        $tracking = $task->checkpoint('label', fn () => $this->carrier->buy($reference));
        $task->log('has a label', ['tracking' => $tracking]);
        $this->db->update('orders', ['tracking' => $tracking], ['reference' => $reference]);
        return ['tracking' => $tracking, 'bought' => count($this->carrier->bought)];
    }
}
