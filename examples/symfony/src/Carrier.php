<?php

namespace App;

use Symfony\Contracts\Service\ResetInterface;

/** Stands for a carrier's client, which remembers what one job has bought. */
final class Carrier implements ResetInterface
{
    /** @var list<string> */
    public array $bought = [];

    /** Buy a label, and return its tracking number. */
    public function buy(string $reference): string
    {
        return $this->bought[] = strtoupper("$reference-" . bin2hex(random_bytes(2)));
    }

    public function reset(): void
    {
        $this->bought = [];
    }
}
