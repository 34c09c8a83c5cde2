<?php
// The service App\Service\Label. The processor starts it once for each trial.

$payload = json_decode(stream_get_contents(STDIN), true, flags: JSON_THROW_ON_ERROR);

if (!isset($payload['reference'], $payload['item'])) {
    fwrite(STDERR, "a label needs a reference and an item\n");
    exit(1); // fails the trial
}

echo json_encode([
    'file' => "labels/{$payload['reference']}.pdf",
    'text' => $payload['item'],
    'trial' => (int) getenv('QUEUED_TRIAL'),
]);
