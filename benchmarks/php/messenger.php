<?php
// Symfony Messenger on its Doctrine transport. With a number it sends so many messages, and without one it works.

use Symfony\Component\Messenger\Bridge\Doctrine\Transport\{Connection, DoctrineTransport};
use Symfony\Component\Messenger\Handler\HandlersLocator;
use Symfony\Component\Messenger\Middleware\HandleMessageMiddleware;
use Symfony\Component\Messenger\Transport\Serialization\PhpSerializer;
use Symfony\Component\Messenger\{Envelope, MessageBus, Worker};

require __DIR__ . '/app.php';
require_once 'Symfony/Component/Messenger/autoload.php';
require_once 'Symfony/Component/Messenger/Bridge/Doctrine/autoload.php';

final class Message
{
    public function __construct(public array $payload)
    {
    }
}

$db = connect();
$transport = new DoctrineTransport(new Connection([], $db), new PhpSerializer());
if ($count = (int) ($argv[1] ?? 0)) {
    $transport->setup();
    $db->transactional(function () use ($transport, $count): void {
        for ($n = 0; $n < $count; $n++) {
            $transport->send(new Envelope(new Message(['n' => $n])));
        }
    });
    exit;
}
$job = new Job($db);
$handlers = new HandlersLocator([Message::class => [fn (Message $message) => $job->execute($message->payload)]]);
(new Worker(['doctrine' => $transport], new MessageBus([new HandleMessageMiddleware($handlers)])))->run();
