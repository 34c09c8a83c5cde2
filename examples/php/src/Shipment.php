<?php

namespace App;

use Queued\Task;

/** Has a label made for each item of an order, and then collects them. */
class Shipment
{
    public function run(Task $task): void
    {
        $folder = "labels/{$task->payload['reference']}";
        $task->updateMeta('folder', $folder); // the children inherit it
        is_dir($folder) || mkdir($folder, recursive: true);
        foreach ($task->payload['items'] as $index => $item) {
            $task->addChild(Label::class, ['number' => $index + 1, 'item' => $item], max_executions: 5);
        }
    }

    public function childTasksCompleted(Task $task): array
    {
        $labels = array_map('file_get_contents', glob("{$task->meta_data['folder']}/*"));
        return ['labels' => $labels, 'refused' => $task->child_counts['Error']];
    }

    public function cleanup(Task $task): void
    {
        array_map('unlink', glob("{$task->meta_data['folder']}/*"));
        rmdir($task->meta_data['folder']);
    }
}
