<?php
// The resident services. `resident` does what command.sh does, and `process.php` what processes.py does.

require __DIR__ . '/../../queued/php/queued.php';

use Queued\{Task, WaitTimeout};

const STEPS = ['first', 'second', 'timed wait', 'third', 'wait', 'last'];
const TIMED_OUT = 'timed out';

function journal(mixed ...$fields): void
{
    file_put_contents(getenv('CHAOS_JOURNAL'), json_encode($fields) . "\n", FILE_APPEND);
}

final class Plain
{
    public function run(Task $task): int
    {
        [$plan, $trial] = [$task->payload, $task->number_of_trials];
        $about = [$task->id, 'run', $trial, (int) getenv('CHAOS_WORKER')];
        journal('start', ...$about, ...[(int) getenv('CHAOS_PROCESSOR'), false]);
        for ($beats = $plan['beats']; $trial <= ($plan['hangs'] ?? 0) || $beats-- > 0;) {
            usleep(50_000);
            journal('beat', ...$about);
        }
        if ($trial <= ($plan['raises'] ?? 0)) {
            journal('raise', ...$about);
            // Every other failure also ends the process.
            $task->id % 2 ? exit(1) : throw new RuntimeException('as planned');
        }
        journal('return', ...$about);
        return $trial;
    }
}

final class Process
{
    public function run(Task $task): array
    {
        [$plan, $results] = [$task->payload, []];
        foreach (STEPS as $step) {
            $results[] = $value = str_ends_with($step, 'wait')
                ? $this->wait($task, $step, $results[2] ?? TIMED_OUT)
                : $task->checkpoint($step, [$this, 'call'], $plan, $step);
            journal('process', $plan['name'], $step, 'got', $value);
            if ($step === 'third' && $plan['raises'] && $task->number_of_trials === 1) {
                exit(1);
            }
        }
        return $results;
    }

    public function call(array $plan, string $step): string
    {
        $value = bin2hex(random_bytes(6));
        journal('process', $plan['name'], $step, 'called', $value);
        usleep((int) ($plan['call'] * 1e6));
        return $value;
    }

    private function wait(Task $task, string $step, string $value): string
    {
        $plan = $task->payload;
        if ($value === TIMED_OUT) {
            journal('process', $plan['name'], $step, 'began', null);
            try {
                $value = $task->waitFor($plan['name'], $step === 'timed wait' ? $plan['patience'] : null);
            } catch (WaitTimeout) {
            }
        }
        $task->sleep("after $step", $plan['call']);
        return $value;
    }
}

Queued\serve(fn (string $model): object => $model === 'resident' ? new Plain() : new Process());
