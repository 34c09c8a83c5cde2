<?php
// The application that every contender runs: it takes 150 ms to boot, and its job makes one INSERT.

require_once 'Doctrine/DBAL/autoload.php';

for ($until = microtime(true) + 0.15; microtime(true) < $until;);
file_put_contents(getenv('BENCH_BOOTS'), "\n", FILE_APPEND);

function connect(): Doctrine\DBAL\Connection
{
    return Doctrine\DBAL\DriverManager::getConnection(['url' => getenv('BENCH_URL')]);
}

final class Job
{
    public function __construct(private Doctrine\DBAL\Connection $db)
    {
    }

    public function execute(array $payload): void
    {
        $this->db->insert('ledger', ['n' => $payload['n'], 'at' => microtime(true), 'bytes' => memory_get_usage()]);
    }
}
