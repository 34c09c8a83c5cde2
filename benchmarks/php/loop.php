<?php
// The plainest queue: read the oldest pending row, run it, and mark it as done.

require __DIR__ . '/app.php';

$db = connect();
$job = new Job($db);
while (true) {
    if ($row = $db->fetchAssociative("SELECT id, payload FROM jobs WHERE status = 'Pending' ORDER BY id LIMIT 1")) {
        $job->execute(json_decode($row['payload'], true));
        $db->update('jobs', ['status' => 'Complete'], ['id' => $row['id']]);
    } else {
        usleep(100_000);
    }
}
