<?php

namespace App;

use Queued\Fail;
use Queued\Task;

/** Writes the label of one item into its shipment's folder. */
class Label
{
    public function execute(array $payload): void
    {
        if (trim($payload['item']) === '') {
            throw new Fail('an item needs a name'); // no retry would help
        }
        $file = sprintf('%s/%03d.txt', Task::current()->meta_data['folder'], $payload['number']);
        file_put_contents($file, "{$payload['number']}: {$payload['item']}");
    }
}
