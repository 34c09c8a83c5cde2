<?php
/**
 * Adds tasks to queued through PDO, and lets a PHP job run as one of its services.
 *
 * It needs PHP 8.0 and nothing else. `queue php` prints this file.
 */

declare(strict_types=1);

namespace Queued;

/** Throw it from a job to fail the task for good, whatever trials remain. */
class Fail extends \RuntimeException
{
}

/** Throw it from a job to run the task again later, without using up a trial. */
class Snooze extends \RuntimeException
{
    /**
     * @param int|float|string $duration seconds, or text such as "10m"
     * @param bool $limit whether to close the task's limit for as long, as after an HTTP 429
     */
    public function __construct(public int|float|string $duration, public bool $limit = false)
    {
        parent::__construct("snoozed for $duration");
    }
}

/** Says what to do when queued's tables are not where `Queue` looks for them. */
final class TablesMissing extends \PDOException
{
    /** The SQLSTATEs of an unknown table or column, on MySQL and on PostgreSQL. */
    private const STATES = ['42S02', '42S22', '42P01', '42703'];
    private const ON_SQLITE = '/no such table|has no column named/';

    /** Return the error with the remedy added, or as it is if it has another cause. */
    public static function explain(\PDOException $error): \PDOException
    {
        $message = $error->getMessage();
        if (!in_array($error->getCode(), self::STATES, true) && !preg_match(self::ON_SQLITE, $message)) {
            return $error;
        }
        $explained = new self(
            "$message; run `queue db upgrade` on this database, and if queued.toml has a schema, "
            . "give it here too, as in new Queued\\Queue(\$pdo, schema: 'queued')"
        );
        $explained->code = $error->getCode();
        $explained->errorInfo = $error->errorInfo;
        return $explained;
    }
}

/** Adds tasks on the application's own connection, and so within its transaction. */
final class Queue
{
    private const NAMES = ['model', 'run_category', 'unique_key'];
    private const MAX_JSON_BYTES = 8 * 1024 * 1024;
    private const MAX_JSON_DEPTH = 100;

    private string $driver;
    private string $prefix = '';

    /**
     * @param ?string $schema the `schema` of queued's configuration, if it has one
     * @param bool $notify whether to wake the processors at the commit, on PostgreSQL
     */
    public function __construct(
        private \PDO $pdo,
        private ?string $schema = null,
        private bool $notify = true,
    ) {
        $this->driver = $pdo->getAttribute(\PDO::ATTR_DRIVER_NAME);
        if (!in_array($this->driver, ['mysql', 'pgsql', 'sqlite'], true)) {
            throw new \InvalidArgumentException(
                "queued runs on MySQL, MariaDB, PostgreSQL and SQLite, not on $this->driver"
            );
        }
        if ($schema !== null) {
            if (!preg_match('/^[A-Za-z_][\w-]{0,55}$/D', $schema)) {
                throw new \InvalidArgumentException(
                    'schema takes up to 56 letters, digits and underscores, as in "queued"'
                );
            }
            $this->prefix = $this->driver === 'mysql' ? "`$schema`." : "\"$schema\".";
        }
    }

    /**
     * Add a task. Return its id, or that of the unfinished task that holds its unique_key.
     *
     * `delay` and `timeout` are seconds.
     */
    public function add(
        string $model,
        array|object $payload = [],
        ?string $run_category = null,
        ?int $priority = null,
        int|float|null $delay = null,
        ?\DateTimeInterface $run_at = null,
        ?int $max_executions = null,
        int|float|null $timeout = null,
        ?\DateTimeInterface $deadline = null,
        ?string $unique_key = null,
        array|object|null $meta_data = null,
        ?bool $break_on_child_fail = null,
    ): int {
        $given = array_filter(get_defined_vars(), fn ($value) => $value !== null);
        if (isset($delay, $run_at)) {
            throw new \InvalidArgumentException('give delay or run_at, not both');
        }
        $values = [];
        foreach ($given as $name => $value) {
            $values[$name === 'delay' ? 'run_at' : $name] = $this->toSql($name, $value);
        }
        // In its silent mode, PDO would lose a task without a word.
        $errorMode = $this->pdo->getAttribute(\PDO::ATTR_ERRMODE);
        $this->pdo->setAttribute(\PDO::ATTR_ERRMODE, \PDO::ERRMODE_EXCEPTION);
        try {
            if ($unique_key !== null && $this->driver === 'mysql') {
                return $this->holderOnMysql($values['unique_key']) ?: $this->insert($values);
            }
            do {
                // The holder can be deleted between the two statements; then the key is free.
                $id = $this->insert($values) ?: $this->holderOf($values['unique_key']);
            } while (!$id);
            return $id;
        } catch (\PDOException $error) {
            throw TablesMissing::explain($error);
        } finally {
            $this->pdo->setAttribute(\PDO::ATTR_ERRMODE, $errorMode);
        }
    }

    /** Check a value, and return the SQL that stands for it, with that SQL's one parameter. */
    private function toSql(string $name, mixed $value): array
    {
        if (in_array($name, self::NAMES, true)) {
            if (!preg_match('/^[^\0]{1,255}$/uD', $value)) {
                throw new \InvalidArgumentException(
                    "$name must be 1 to 255 characters of UTF-8, without NUL"
                );
            }
            // So the name arrives whole, whatever character set the connection has.
            return match ($this->driver) {
                'mysql' => ['CONVERT(UNHEX(?) USING utf8mb4)', bin2hex($value)],
                'pgsql' => ["convert_from(decode(?, 'hex'), 'UTF8')", bin2hex($value)],
                'sqlite' => ['?', $value],
            };
        }
        if ($value instanceof \DateTimeInterface) {
            self::checkRange("the year of $name", (int) $value->format('Y'), 1970, 9998);
            $utc = gmdate('Y-m-d H:i:s', $value->getTimestamp()) . $value->format('.v');
            return ['?', $this->driver === 'pgsql' ? "$utc+00" : $utc];
        }
        if (is_bool($value)) {
            return ['?', $value ? '1' : '0'];
        }
        if (is_array($value) || is_object($value)) {
            return ['?', self::toJsonObject($name, $value)];
        }
        $least = ['priority' => -2147483647, 'timeout' => 0.001][$name] ?? 0;
        self::checkRange($name, $value, $least, 2147483647);
        $number = is_int($value) ? (string) $value : sprintf('%.3F', $value);
        if ($name !== 'delay') {
            return ['?', $number];
        }
        // The database's clock is the one that decides when a task is due.
        return [match ($this->driver) {
            'mysql' => 'UTC_TIMESTAMP(6) + INTERVAL ROUND(? * 1000000) MICROSECOND',
            'pgsql' => 'clock_timestamp() + make_interval(secs => ?)',
            'sqlite' => "strftime('%Y-%m-%d %H:%M:%f', 'now', ? || ' seconds')",
        }, $number];
    }

    private static function checkRange(string $name, int|float $value, int|float $least, int $most): void
    {
        if (!($value >= $least && $value <= $most)) {
            throw new \InvalidArgumentException("$name must be from $least to $most, not $value");
        }
    }

    private static function toJsonObject(string $name, array|object $value): string
    {
        try {
            // All ASCII, so that the connection's character set does not matter.
            $json = json_encode($value, JSON_FLAGS, self::MAX_JSON_DEPTH);
        } catch (\JsonException $error) {
            throw new \InvalidArgumentException(
                "$name cannot be stored as JSON: {$error->getMessage()}"
            );
        }
        if ($json !== '[]' && $json[0] !== '{') {
            throw new \InvalidArgumentException("$name needs keys, as in ['order' => 7]");
        }
        if (strlen($json) > self::MAX_JSON_BYTES) {
            throw new \InvalidArgumentException(
                "$name is larger than the limit of 8 MiB; store the data elsewhere and pass its name"
            );
        }
        return $json === '[]' ? '{}' : $json;
    }

    /** Insert a task and return its id, or 0 if its unique_key is held. */
    private function insert(array $values): int
    {
        $columns = implode(', ', array_keys($values));
        $expressions = implode(', ', array_column($values, 0));
        $sql = "INSERT INTO {$this->prefix}queue ($columns) VALUES ($expressions)";
        if ($this->driver === 'pgsql') {
            $channel = $this->schema === null ? 'queued' : "queued_$this->schema";
            $sql .= $this->notify ? " RETURNING id, pg_notify('$channel', '')" : ' RETURNING id';
        }
        $insert = $this->pdo->prepare($sql);
        $insert->execute(array_column($values, 1));
        if ($this->driver === 'pgsql') {
            return (int) $insert->fetchColumn();
        }
        return $insert->rowCount() ? (int) $this->pdo->lastInsertId() : 0;
    }

    private function holderOf(array $key): int
    {
        [$expression, $parameter] = $key;
        $select = $this->pdo->prepare(
            "SELECT task_id FROM {$this->prefix}queue_keys WHERE unique_key = $expression"
        );
        $select->execute([$parameter]);
        return (int) $select->fetchColumn();
    }

    /**
     * Return the task that surely holds a key, or 0. A processor cancels any duplicate that passes.
     *
     * A transaction may see an old snapshot, in which a finished task still holds its key. A locking
     * read would see the truth, but would hold up the processors until that transaction ends.
     */
    private function holderOnMysql(array $key): int
    {
        if ($this->pdo->inTransaction()) {
            return 0;
        }
        [$expression, $parameter] = $key;
        [$tasks, $keys] = ["{$this->prefix}queue", "{$this->prefix}queue_keys"];
        // The second half finds a task whose key no processor has checked yet, and that will get it.
        $select = $this->pdo->prepare(<<<SQL
            SELECT k.task_id AS id FROM $keys AS k LEFT JOIN $tasks AS holder ON holder.id = k.task_id
            WHERE k.unique_key = $expression
            AND (k.held_until > UTC_TIMESTAMP(6) OR (holder.finished IS NULL AND holder.replayed = 0))
            UNION ALL
            SELECT added.id FROM $tasks AS added
            LEFT JOIN $keys AS k ON k.unique_key = added.unchecked_key
            LEFT JOIN $tasks AS holder ON holder.id = k.task_id
            WHERE added.unchecked_key = $expression AND added.finished IS NULL AND added.replayed = 0
            AND (holder.id IS NULL OR holder.finished <= added.created OR holder.replayed = 1)
            AND (k.held_until IS NULL OR k.held_until <= added.created)
            ORDER BY id LIMIT 1
            SQL);
        $select->execute([$parameter, $parameter]);
        return (int) $select->fetchColumn();
    }
}

/**
 * Shows a job the task that it is running, and lets it act on that task.
 *
 * Each column is a property, as in `$task->payload`, `$task->meta_data` and `$task->child_failed`.
 * So are `step` and `child_counts`.
 */
final class Task
{
    private static ?self $current = null;

    private function __construct(private array $columns, private string $outputPath)
    {
    }

    /** Return the task for which the processor started this program. */
    public static function current(): self
    {
        if (!getenv('QUEUED_TASK')) {
            throw new \LogicException(
                'no task is running here; name this script as the command of a service in queued.toml'
            );
        }
        return self::$current ??= new self(
            ['step' => getenv('QUEUED_STEP')] + decode(file_get_contents(getenv('QUEUED_TASK'))),
            getenv('QUEUED_OUTPUT'),
        );
    }

    public function __get(string $name): mixed
    {
        if (!array_key_exists($name, $this->columns)) {
            $known = implode(', ', array_keys($this->columns));
            throw new \OutOfRangeException("a task has no \"$name\"; it has $known");
        }
        return $this->columns[$name];
    }

    public function __isset(string $name): bool
    {
        return isset($this->columns[$name]);
    }

    /**
     * Add a child. It is stored with this step's success, so a retry never adds it twice.
     *
     * The options are named arguments, as for Queue::add, except for unique_key.
     */
    public function addChild(string $model, array|object $payload = [], mixed ...$options): void
    {
        $options = array_map(
            fn ($value) => $value instanceof \DateTimeInterface ? $value->format('Y-m-d\TH:i:s.vP') : $value,
            $options,
        );
        $this->write('add_child', ['model' => $model, 'payload' => $payload] + $options);
    }

    /** Set one key of this task's meta_data, or of its root's. It stays if the trial fails. */
    public function updateMeta(string $key, mixed $value, bool $root = false): void
    {
        $this->write('update_meta', ['key' => $key, 'value' => $value, 'root' => $root]);
        $this->columns['meta_data'][$key] = $value;
    }

    /** Report progress, which `queue show` and the dashboard display. */
    public function progress(int|float $done, int|float|null $total = null): void
    {
        $this->write('progress', ['done' => $done, 'total' => $total]);
    }

    /** Send a message through the broker, if this step succeeds. */
    public function publish(string $routingKey, mixed $body): void
    {
        $this->write('publish', ['routing_key' => $routingKey, 'body' => $body]);
    }

    /** Run the task again later, without using up a trial. Under `run`, throw Snooze instead. */
    public function snooze(int|float|string $duration, bool $limit = false): void
    {
        $this->write('snooze', $limit ? ['seconds' => $duration, 'limit' => true] : $duration);
    }

    /** Fail the task for good. Under `run`, throw Fail instead. */
    public function fail(string $reason): void
    {
        $this->write('fail', $reason, JSON_INVALID_UTF8_SUBSTITUTE);
    }

    // The names that classes with `run`, `childTasksCompleted` and `cleanup` already use.

    public function getId(): int
    {
        return $this->id;
    }

    public function getMetaData(): array
    {
        return $this->meta_data;
    }

    public function updateMetaData(string|int $key, mixed $value, bool $root = false): void
    {
        $this->updateMeta((string) $key, $value, $root);
    }

    public function getChildFailed(): bool
    {
        return $this->child_failed;
    }

    public function getTimesExecuted(): int
    {
        return $this->number_of_trials;
    }

    public function getQueueGroup(): string
    {
        return $this->run_category;
    }

    private function write(string $call, mixed $value, int $flags = 0): void
    {
        $line = json_encode([$call => $value], JSON_FLAGS | JSON_UNESCAPED_UNICODE | $flags) . "\n";
        if (file_put_contents($this->outputPath, $line, FILE_APPEND | LOCK_EX) !== strlen($line)) {
            throw new \RuntimeException("cannot append to $this->outputPath; free some disk space");
        }
    }
}

/**
 * Run the current step of a job, and exit.
 *
 * The job is an object, or a class to build, with `execute($payload)` or `run($task)`, and perhaps
 * `childTasksCompleted($task)` and `cleanup($task)`. It may also be a function of the payload.
 * Without one, it is the class that the task's model names.
 */
function run(object|string|null $job = null): void
{
    $task = Task::current();
    $hasEnded = false;
    register_shutdown_function(function () use (&$hasEnded): void {
        // die("text") exits with 0, which would count as success. This goes after other handlers.
        $hasEnded || register_shutdown_function(function (): void {
            fwrite(STDERR, "\nthe job ended the program before it returned\n");
            exit(255);
        });
    });
    // Stdout is for the result, so what the job prints goes to the log. Buffers flush at the exit.
    ob_start(function (string $printed): string {
        fwrite(STDERR, $printed);
        return '';
    }, 1);
    $status = 0;
    try {
        printResult(callStep($job ?? $task->model, $task));
    } catch (Snooze $snooze) {
        $task->snooze($snooze->duration, $snooze->limit);
    } catch (Fail $fail) {
        $task->fail($fail->getMessage());
    } catch (\Throwable $error) {
        fwrite(STDERR, "$error\n");
        $status = 1;
    }
    $hasEnded = true;
    exit($status);
}

/** @internal */
const JSON_FLAGS = JSON_THROW_ON_ERROR | JSON_PRESERVE_ZERO_FRACTION | JSON_UNESCAPED_SLASHES;

/** @internal Call the job's method for the task's step, and return its value. */
function callStep(object|string $job, Task $task): mixed
{
    $job = is_string($job) ? new $job() : $job;
    if ($task->step !== 'run') {
        $method = $task->step === 'cleanup' ? 'cleanup' : 'childTasksCompleted';
        if (!method_exists($job, $method)) {
            return null;
        }
    } elseif (method_exists($job, 'execute')) {
        return callWithPayload([$job, 'execute'], $task);
    } elseif (method_exists($job, 'run')) {
        $method = 'run';
    } elseif (is_callable($job)) {
        return callWithPayload($job, $task);
    } else {
        throw new \LogicException($job::class . ' needs a method execute($payload) or run($task)');
    }
    $value = $job->$method($task);
    if ($value === false && $method !== 'cleanup') {
        throw new \RuntimeException($job::class . "::$method returned false");
    }
    return $value;
}

/** @internal Give the payload as an array, unless the parameter's type asks for text or an object. */
function callWithPayload(callable $function, Task $task): mixed
{
    $parameter = (new \ReflectionFunction(\Closure::fromCallable($function)))->getParameters()[0] ?? null;
    return $function(match (ltrim((string) $parameter?->getType(), '?')) {
        'string' => rtrim(stream_get_contents(STDIN)),
        'object', 'stdClass' => decode(stream_get_contents(STDIN), asArray: false),
        default => $task->payload,
    });
}

/** @internal A result with no JSON form is dropped, because the work itself is done. */
function printResult(mixed $result): void
{
    try {
        fwrite(STDOUT, json_encode($result, JSON_FLAGS | JSON_UNESCAPED_UNICODE));
    } catch (\JsonException $error) {
        fwrite(STDERR, "the result was dropped: {$error->getMessage()}\n");
    }
}

/** @internal */
function decode(string $json, bool $asArray = true): array|object
{
    return json_decode($json, $asArray, flags: JSON_THROW_ON_ERROR | JSON_BIGINT_AS_STRING);
}
