<?php
/**
 * Adds tasks to queued through PDO, and lets PHP jobs run as its services.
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
     * @param bool|string $limit whether to close the task's limits for as long, or the name of one to close
     */
    public function __construct(public int|float|string $duration, public bool|string $limit = false)
    {
        parent::__construct("snoozed for $duration");
    }
}

/** A checkpoint, a sleep, a wait or a call was misused. It fails the task for good. */
final class CheckpointError extends Fail
{
}

/** A called task has no result to give. Uncaught, that fails its caller for good. */
final class TaskFailed extends Fail
{
    /** @param object $task has that task's columns as properties */
    public function __construct(string $message, public object $task)
    {
        parent::__construct($message);
    }
}

/** The signal that a job was waiting for has not come in time. */
final class WaitTimeout extends \RuntimeException
{
}

/** Ends a run that sleeps or waits. It is not an Exception, so `catch (Exception)` lets it pass. */
final class Suspended extends \Error
{
}

/** Says what to do when queued's tables are not where `Queue` looks for them. */
final class TablesMissing extends \PDOException
{
    /** The SQLSTATEs of an unknown table or column, on MySQL and on PostgreSQL. */
    private const STATES = ['42S02', '42S22', '42P01', '42703'];
    /** The messages where the SQLSTATE does not tell: SQLite's, and MySQL's for a missing schema. */
    private const MESSAGES = '/no such table|has no column named|: 1049 /';

    /** Return the error with the remedy added, or as it is if it has another cause. */
    public static function explain(\PDOException $error): \PDOException
    {
        $message = $error->getMessage();
        if (!in_array($error->getCode(), self::STATES, true) && !preg_match(self::MESSAGES, $message)) {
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
    private const NAMES = ['model', 'run_category', 'unique_key', 'name'];
    /** The columns that `get` returns, by type. */
    private const COLUMNS = [
        'int' => ['id', 'number_of_trials', 'priority', 'max_executions', 'parent_id'],
        'float' => ['timeout'],
        'bool' => ['executed', 'child_failed', 'break_on_child_fail'],
        'text' => ['model', 'status', 'run_category', 'unique_key', 'processor_id', 'error_type', 'error'],
        'json' => ['payload', 'meta_data', 'result'],
        'instant' => ['run_at', 'deadline', 'created', 'first_processed', 'last_processed', 'finished'],
    ];

    private object $connection;
    // These three hold for the length of one call.
    private ?\PDO $pdo = null;
    private string $driver;
    private string $prefix;

    /**
     * @param \PDO|\Doctrine\DBAL\Connection|\Closure(): \PDO $pdo the application's connection
     * @param ?string $schema the `schema` of queued's configuration, if it has one
     * @param bool $notify whether to wake the processors at the commit, on PostgreSQL
     */
    public function __construct(object $pdo, private ?string $schema = null, private bool $notify = true)
    {
        Program::$hasQueue = true;
        if (!($pdo instanceof \PDO || $pdo instanceof \Closure || method_exists($pdo, 'getNativeConnection'))) {
            throw new \InvalidArgumentException(
                'Queue takes a PDO, a function that returns one, or a connection of Doctrine DBAL 3.3 '
                . 'or later, not ' . get_debug_type($pdo)
            );
        }
        if ($schema !== null && !preg_match('/^[A-Za-z_][\w-]{0,55}$/D', $schema)) {
            throw new \InvalidArgumentException('schema takes up to 56 letters, digits and underscores, as in "queued"');
        }
        $this->connection = $pdo;
        Connections::watch($pdo);
    }

    /**
     * Add a task. Return its id, or that of the model's task that holds its unique_key.
     *
     * `delay`, `timeout` and `unique_for` are seconds.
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
        int|float|null $unique_for = null,
    ): int {
        $given = array_filter(get_defined_vars(), fn (mixed $value): bool => $value !== null);
        if (isset($delay, $run_at)) {
            throw new \InvalidArgumentException('give delay or run_at, not both');
        }
        if (isset($unique_for) && !isset($unique_key)) {
            throw new \InvalidArgumentException('unique_for needs a unique_key');
        }
        return $this->connected(function () use ($given): int {
            $values = [];
            foreach ($given as $name => $value) {
                $values[$name === 'delay' ? 'run_at' : $name] = $this->toSql($name, $value);
            }
            if (isset($values['unique_key']) && $this->driver === 'mysql') {
                return $this->holderOnMysql($values) ?: $this->insert('queue', $values);
            }
            do {
                // The holder can be deleted between the two statements; then the key is free.
                $id = $this->insert('queue', $values) ?: $this->holderOf($values);
            } while (!$id);
            return $id;
        });
    }

    /** Send a signal to every task that waits for it, now or later. Return false if it was sent before. */
    public function signal(string $name, mixed $value = null): bool
    {
        $json = Json::encode("the signal's value", $value);
        return $this->connected(function () use ($name, $json): bool {
            $values = ['name' => $this->toSql('name', $name), 'value' => $this->textSql($json)];
            return $this->insert('queue_signals', $values, ifAbsent: true) > 0;
        });
    }

    /** Return a task with its columns as properties, or null if there is none with this id. */
    public function get(int $id): ?object
    {
        return $this->connected(function () use ($id): ?object {
            [$types, $expressions] = [[], []];
            foreach (self::COLUMNS as $type => $names) {
                foreach ($names as $name) {
                    $types[$name] = $type;
                    $expressions[] = $this->columnSql($name, $type);
                }
            }
            $sql = 'SELECT ' . implode(', ', $expressions) . " FROM {$this->prefix}queue WHERE id = $id";
            $rows = $this->pdo->query($sql)->fetchAll(\PDO::FETCH_NUM);
            if (!$rows) {
                return null;
            }
            $task = array_combine(array_keys($types), array_map([self::class, 'fromSql'], $types, $rows[0]));
            [$task['payload'], $task['meta_data']] = [$task['payload'] ?? [], $task['meta_data'] ?? []];
            return (object) $task;
        });
    }

    /** Do work on the connection that the application has now, which a reconnect may have replaced. */
    private function connected(\Closure $work): mixed
    {
        $source = $this->connection;
        if (method_exists($source, 'ensureConnectedToPrimary')) {
            $source->ensureConnectedToPrimary();
        }
        $pdo = match (true) {
            $source instanceof \PDO => $source,
            $source instanceof \Closure => Connections::watch($source()),
            default => $source->getNativeConnection(),
        };
        $driver = $pdo instanceof \PDO ? $pdo->getAttribute(\PDO::ATTR_DRIVER_NAME) : get_debug_type($pdo);
        if (!$pdo instanceof \PDO || !in_array($driver, ['mysql', 'pgsql', 'sqlite'], true)) {
            throw new \InvalidArgumentException("queued needs pdo_mysql, pdo_pgsql or pdo_sqlite, not $driver");
        }
        $quote = $driver === 'mysql' ? '`' : '"';
        $this->prefix = $this->schema === null ? '' : "$quote$this->schema$quote.";
        [$this->pdo, $this->driver] = [$pdo, $driver];
        // In its silent mode, PDO would lose a task without a word.
        $errorMode = $pdo->getAttribute(\PDO::ATTR_ERRMODE);
        $pdo->setAttribute(\PDO::ATTR_ERRMODE, \PDO::ERRMODE_EXCEPTION);
        try {
            return $work();
        } catch (\PDOException $error) {
            self::reportLoss($source);
            throw TablesMissing::explain($error);
        } finally {
            $pdo->setAttribute(\PDO::ATTR_ERRMODE, $errorMode);
            $this->pdo = null; // A connection that the application closes must not stay open here.
        }
    }

    /** Let Doctrine find out if its connection is gone, since only then does it make a new one. */
    private static function reportLoss(object $source): void
    {
        try {
            method_exists($source, 'executeQuery') && $source->executeQuery('SELECT 1');
        } catch (\Exception) {
            // The caller gets the first error.
        }
    }

    /** Return the SQL and the parameter for text that arrives whole in any character set. */
    private function textSql(string $text): array
    {
        return match ($this->driver) {
            'mysql' => ['CONVERT(FROM_BASE64(?) USING utf8mb4)', base64_encode($text)],
            'pgsql' => ["convert_from(decode(?, 'base64'), 'UTF8')", base64_encode($text)],
            'sqlite' => ['?', $text],
        };
    }

    /** Return SQL that reads a column alike in any character set, time zone and date style. */
    private function columnSql(string $name, string $type): string
    {
        $isText = $type === 'text' || $type === 'json';
        if ($this->driver !== 'pgsql') {
            return $isText ? "CASE WHEN `$name` IS NOT NULL THEN HEX(`$name`) END" : "`$name`";
        }
        return match (true) {
            $isText => "encode(convert_to($name::text, 'UTF8'), 'hex')",
            $type === 'instant' => "to_char($name AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US')",
            default => $name,
        };
    }

    private static function fromSql(string $type, mixed $value): mixed
    {
        if ($value === null) {
            return null;
        }
        if ($type === 'json') {
            try {
                return Json::decode(hex2bin($value));
            } catch (\JsonException) {
                return hex2bin($value);
            }
        }
        $utc = new \DateTimeZone('UTC');
        return match ($type) {
            'int' => (int) $value,
            'float' => (float) $value,
            'bool' => (bool) $value,
            'text' => hex2bin($value),
            'instant' => (new \DateTimeImmutable($value, $utc))->setTimezone($utc)->format('Y-m-d\TH:i:s.uP'),
        };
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
            return $this->textSql($value);
        }
        if ($name === 'payload' || $name === 'meta_data') {
            return $this->textSql(Json::encodeObject($name, $value));
        }
        if ($value instanceof \DateTimeInterface) {
            self::checkRange("the year of $name", (int) $value->format('Y'), 1970, 9998);
            $utc = gmdate('Y-m-d H:i:s', $value->getTimestamp()) . $value->format('.v');
            return ['?', $this->driver === 'pgsql' ? "$utc+00" : $utc];
        }
        if (is_bool($value)) {
            return ['?', $value ? '1' : '0'];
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

    /** Insert a row and return its id, or 0 if its key is taken. */
    private function insert(string $table, array $values, bool $ifAbsent = false): int
    {
        $columns = implode(', ', array_keys($values));
        $expressions = implode(', ', array_column($values, 0));
        $sql = "INTO $this->prefix$table ($columns) VALUES ($expressions)";
        $sql = match (true) {
            !$ifAbsent => "INSERT $sql",
            $this->driver === 'mysql' => "INSERT IGNORE $sql",
            default => "INSERT $sql ON CONFLICT DO NOTHING",
        };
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

    private function holderOf(array $values): int
    {
        $select = $this->pdo->prepare($this->keyQuery($values));
        $select->execute([$values['unique_key'][1], $values['model'][1]]);
        return (int) $select->fetchColumn();
    }

    /** Build the query for the row that names a key's holder. It takes the key and the model. */
    private function keyQuery(array $values): string
    {
        return "SELECT task_id, held_until FROM {$this->prefix}queue_keys"
            . " WHERE unique_key = {$values['unique_key'][0]} AND model IN ({$values['model'][0]}, '')"
            . ' ORDER BY task_id DESC LIMIT 1';
    }

    /**
     * Return the task that surely holds a key, or 0. A processor cancels any duplicate that passes.
     *
     * A transaction may see an old snapshot, in which a finished task still holds its key. A locking
     * read would see the truth, but would hold up the processors until that transaction ends.
     */
    private function holderOnMysql(array $values): int
    {
        if ($this->pdo->inTransaction()) {
            return 0;
        }
        [$key, $model, $tasks] = [$values['unique_key'], $values['model'], "{$this->prefix}queue"];
        // The second half finds a task whose key no processor has checked yet, and that will get it.
        $select = $this->pdo->prepare(<<<SQL
            WITH k AS ({$this->keyQuery($values)})
            SELECT k.task_id AS id FROM k LEFT JOIN $tasks AS holder ON holder.id = k.task_id
            WHERE k.held_until > UTC_TIMESTAMP(6) OR (holder.finished IS NULL AND holder.replayed = 0)
            UNION ALL
            SELECT added.id FROM $tasks AS added
            LEFT JOIN k ON true
            LEFT JOIN $tasks AS holder ON holder.id = k.task_id
            WHERE added.unchecked_key = $key[0] AND added.model = $model[0]
            AND added.finished IS NULL AND added.replayed = 0
            AND (holder.id IS NULL OR holder.finished <= added.created OR holder.replayed = 1)
            AND (k.held_until IS NULL OR k.held_until <= added.created)
            ORDER BY id LIMIT 1
            SQL);
        $select->execute([$key[1], $model[1], $key[1], $model[1]]);
        return (int) $select->fetchColumn();
    }
}

/**
 * Shows a job the task that it is running, and lets it act on that task.
 *
 * Each column is a property, and so are `step` and `child_counts`.
 *
 * @property-read int $id
 * @property-read string $model
 * @property-read string $run_category
 * @property-read string $step
 * @property-read array $payload
 * @property-read array $meta_data
 * @property-read int $number_of_trials
 * @property-read ?int $parent_id
 * @property-read bool $child_failed
 * @property-read array<string, int> $child_counts
 */
final class Task
{
    /** @internal */
    public static ?self $current = null;

    /** @internal Whether the job has called a method that only older job classes use. */
    public bool $usedOlderName = false;

    /** @internal A resident worker is sent only some of the columns, and asks for the rest. */
    public function __construct(private array $columns, private ?Exchange $exchange = null)
    {
    }

    /** Return the task that is running. In a chunk, that is the first. */
    public static function current(): self
    {
        if (!self::$current && !getenv('QUEUED_TASK')) {
            throw new \LogicException(getenv('QUEUED_INPUT')
                ? 'no task is running here; a resident command runs its tasks inside Queued\serve()'
                : 'no task is running here; name this script as the command of a service in queued.toml');
        }
        Program::$hasTask = true;
        return self::$current ??= new self(
            ['step' => getenv('QUEUED_STEP')] + Json::decode(file_get_contents(getenv('QUEUED_TASK'))),
        );
    }

    public function __get(string $name): mixed
    {
        if (!$this->has($name)) {
            $known = implode(', ', array_keys($this->columns));
            throw new \OutOfRangeException("a task has no \"$name\"; it has $known");
        }
        return $this->columns[$name];
    }

    public function __isset(string $name): bool
    {
        return $this->has($name) && isset($this->columns[$name]);
    }

    /**
     * Add a child. It is stored with this step's success, so a retry never adds it twice.
     *
     * The options are named arguments, as for Queue::add, except for unique_key.
     */
    public function addChild(string $model, array|object $payload = [], mixed ...$options): void
    {
        $this->write('add_child', self::child($model, $payload, ...$options));
    }

    /** Set one key of this task's meta_data, or of its root's. It stays if the trial fails. */
    public function updateMeta(string $key, mixed $value, bool $root = false): void
    {
        $json = Json::encode('meta_data', $value);
        $update = ['key' => Json::encode('the key', $key), 'value' => $json, 'root' => json_encode($root)];
        $this->write('update_meta', Json::join($update));
        $this->columns['meta_data'][$key] = Json::decode($json);
    }

    /** Report progress, which `queue show` and the dashboard display. */
    public function progress(int|float $done, int|float|null $total = null): void
    {
        $this->write('progress', Json::encode('progress', ['done' => $done, 'total' => $total]));
    }

    /** Send a message through the broker, if this step succeeds. */
    public function publish(string $routingKey, mixed $body): void
    {
        $key = Json::encode('the routing key', $routingKey);
        $message = ['routing_key' => $key, 'body' => Json::encode('body', $body)];
        $this->write('publish', Json::join($message));
    }

    /** Add a line to the task's log. The level is one of PSR-3's, and a field may be an exception. */
    public function log(string $message, array $fields = [], string $level = 'info'): void
    {
        $level = ['notice' => 'info', 'alert' => 'critical', 'emergency' => 'critical'][$level] ?? $level;
        $fields = array_map(fn (mixed $value) => $value instanceof \Stringable ? "$value" : $value, $fields);
        $line = ['message' => $message, 'fields' => (object) $fields, 'level' => $level];
        $this->write('log', json_encode($line, JSON_PARTIAL_OUTPUT_ON_ERROR | JSON_INVALID_UTF8_SUBSTITUTE));
    }

    /** Run the task again later, without using up a trial. In a job, throw Snooze instead. */
    public function snooze(int|float|string $duration, bool|string $limit = false): void
    {
        $this->end(new Snooze($duration, $limit));
    }

    /** Fail the task for good. In a job, throw Fail instead. */
    public function fail(string $reason): void
    {
        $this->end(new Fail($reason));
    }

    // What only a resident worker has.

    /**
     * Call a function and commit its result. Later runs get that result without the call.
     *
     * In every run, the result comes back as it does from JSON, so an object becomes an array.
     */
    public function checkpoint(string $name, callable $function, mixed ...$arguments): mixed
    {
        $call = Json::encode('the name', ['name' => $name]);
        self::refuseInTransaction('checkpoint');
        return $this->exchange('checkpoint')->checkpoint($this->id, $call, fn () => $function(...$arguments));
    }

    /** Suspend the task for a time, or until an instant. It then runs again from the top. */
    public function sleep(string $name, int|float|string|\DateTimeInterface $duration): void
    {
        $this->record('sleep', Json::encode('sleep', ['name' => $name, 'duration' => self::option($duration)]));
    }

    /** Suspend the task until a signal has come, and return its value or throw WaitTimeout. */
    public function waitFor(string $signal, int|float|string|\DateTimeInterface|null $timeout = null): mixed
    {
        return $this->record('wait_for', Json::encode('waitFor', ['signal' => $signal, 'timeout' => self::option($timeout)]));
    }

    /** Add a child once, suspend the task until that is final, and return its result or throw TaskFailed. */
    public function call(string $name, string $model, array|object $payload = [], mixed ...$options): mixed
    {
        $child = self::child($model, $payload, ...$options);
        return $this->record('call', Json::join(['name' => Json::encode('the name', $name), 'child' => $child]));
    }

    /**
     * Call several tasks, and return their results in order.
     *
     * It throws for the first that has failed, or with `returnErrors` lists its TaskFailed.
     *
     * @param iterable<array> $tasks each has the keys `model`, `payload` and any options of addChild
     */
    public function callMany(string $name, iterable $tasks, bool $returnErrors = false): array
    {
        $children = [];
        foreach ($tasks as $task) {
            $children[] = self::child(...$task);
        }
        $answers = $this->record('call_many', Json::join([
            'name' => Json::encode('the name', $name),
            'children' => '[' . implode(',', $children) . ']',
            'return_errors' => json_encode($returnErrors),
        ]));
        return array_map(fn (array $each) => isset($each['error']) ? Errors::rebuild($each['error']) : $each['value'], $answers);
    }

    /** Record a child that is added only if this task ends as a final Error or Cancelled. */
    public function undo(string $name, string $model, array|object $payload = [], mixed ...$options): void
    {
        $child = self::child($model, $payload, ...$options);
        $this->record('undo', Json::join(['name' => Json::encode('the name', $name), 'child' => $child]));
    }

    /**
     * Yield the stored children in order of id, fetched a page at a time.
     *
     * @return \Generator<int, object> each has its columns as properties
     */
    public function children(?string $status = null): \Generator
    {
        $after = 0;
        while ($page = $this->ask('children', Json::encode('status', ['status' => $status, 'after' => $after]))) {
            foreach ($page as $child) {
                $after = $child['id'];
                yield (object) $child;
            }
        }
    }

    /** @internal Return the payload as JSON, with its numbers as they were spelt. */
    public function payloadText(): string
    {
        return $this->exchange ? $this->ask('payload_text', 'null') : rtrim(stream_get_contents(STDIN));
    }

    // The names that classes with `run`, `childTasksCompleted` and `cleanup` already use.

    public function getId(): int
    {
        return $this->byOlderName()->id;
    }

    public function getMetaData(): array
    {
        return $this->byOlderName()->meta_data;
    }

    public function updateMetaData(string|int $key, mixed $value, bool $root = false): void
    {
        $this->byOlderName()->updateMeta((string) $key, $value, $root);
    }

    public function getChildFailed(): bool
    {
        return $this->byOlderName()->child_failed;
    }

    public function getTimesExecuted(): int
    {
        return $this->byOlderName()->number_of_trials;
    }

    public function getQueueGroup(): string
    {
        return $this->byOlderName()->run_category;
    }

    private function byOlderName(): self
    {
        $this->usedOlderName = true;
        return $this;
    }

    private function has(string $name): bool
    {
        if ($this->exchange && !array_key_exists($name, $this->columns) && !isset($this->columns['child_counts'])) {
            $this->columns += $this->ask('columns', 'null');
        }
        return array_key_exists($name, $this->columns);
    }

    private function write(string $name, string $json): void
    {
        $this->exchange ? $this->ask($name, $json) : Program::write($name, $json);
    }

    private function ask(string $name, string $json): mixed
    {
        return $this->exchange($name)->ask($this->id, $name, $json);
    }

    private function record(string $name, string $json): mixed
    {
        self::refuseInTransaction($name);
        return $this->ask($name, $json);
    }

    private static function refuseInTransaction(string $call): void
    {
        if (Connections::inTransaction()) {
            throw new CheckpointError(
                "$call cannot be used inside a transaction, whose rollback would not undo the record; "
                . "put the transaction inside a checkpoint's function"
            );
        }
    }

    private function exchange(string $call): Exchange
    {
        return $this->exchange ?? throw new Fail(
            "$call needs a resident worker; set resident = true, and call Queued\\serve() in its script"
        );
    }

    private function end(Fail|Snooze $ending): void
    {
        $this->exchange ? throw $ending : Program::endWith(...Errors::line($ending));
    }

    private static function child(string $model, array|object $payload = [], mixed ...$options): string
    {
        $child = ['model' => Json::encode('model', $model), 'payload' => Json::encodeObject('payload', $payload)];
        foreach ($options as $name => $value) {
            $child[$name] = Json::encode((string) $name, self::option($value));
        }
        return Json::join($child);
    }

    private static function option(mixed $value): mixed
    {
        return $value instanceof \DateTimeInterface ? $value->format('Y-m-d\TH:i:s.vP') : $value;
    }
}

/**
 * Run tasks, one after another, until the processor has no more use for this process.
 *
 * @param ?callable(string): (object|string) $jobFor is given a task's model, and returns its job as
 *     for `run`. Without it, the job is the class that the model names.
 * @param ?callable(): mixed $after is called after each step, to reset what a job may have changed
 */
function serve(?callable $jobFor = null, ?callable $after = null): void
{
    $worker = Worker::$current ?? throw new \LogicException(
        'Queued\serve() needs resident = true; name this script as such a command in queued.toml'
    );
    $worker->serve($jobFor ?? fn (string $model): string => $model, $after);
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
    $program = Program::current();
    $program->isInJob = true;
    try {
        $job = Step::build($job ?? $task->model);
        Step::requireSteps($job, $task);
        $result = Program::resultLine(Step::call($job, $task));
        $job = null; // Its destructor may have work left to do, and may fail.
        $program->result = $result;
    } catch (\Throwable $error) {
        $program->report($error);
    }
    $program->isInJob = false;
    exit(isset($error) ? 1 : 0);
}

/**
 * Say that a script that does not use `run` has done its work. Outside a task, it does nothing.
 *
 * The trial still fails if the script goes on to exit with another code than 0.
 */
function succeed(mixed $result = null): void
{
    if ($program = Program::ofTask()) {
        $program->result = Program::resultLine($result);
    }
}

/** @internal Fails a trial whose `run` or `childTasksCompleted` said that its work is not done. */
final class ReturnedFalse extends \RuntimeException
{
    public function __construct(string $message, public bool $isFinal)
    {
        parent::__construct($message);
    }
}

/** @internal Fails a task whose class has hooks for which the processor would not start it. */
final class MissingSteps extends Fail
{
}

/** @internal Fails a trial whose job has returned in the middle of a transaction. */
final class OpenTransaction extends \LogicException
{
}

/** @internal Knows the connections that a `Queue` was given, without keeping them open. */
final class Connections
{
    private static ?\WeakMap $watched = null;

    /** Remember a connection, and return it. */
    public static function watch(mixed $connection): mixed
    {
        if ($connection instanceof \PDO || (is_object($connection) && method_exists($connection, 'isAutoCommit'))) {
            self::$watched ??= new \WeakMap();
            self::$watched[$connection] = true;
        }
        return $connection;
    }

    public static function inTransaction(): bool
    {
        foreach (self::$watched ?? [] as $each => $_) {
            // Without auto-commit, Doctrine is always in a transaction of its own.
            $isOpen = $each instanceof \PDO
                ? $each->inTransaction()
                : $each->getTransactionNestingLevel() > (int) !$each->isAutoCommit();
            if ($isOpen) {
                return true;
            }
        }
        return false;
    }
}

/** @internal Calls a job's method for one step of a task. */
final class Step
{
    private const HOOKS = ['child_tasks_completed' => 'childTasksCompleted', 'cleanup' => 'cleanup'];

    public static function build(object|string $job): object
    {
        return is_string($job) ? new $job() : $job;
    }

    /** @return array<string, string> the job's methods for hooks, by step */
    public static function hooks(object $job): array
    {
        return array_filter(self::HOOKS, fn (string $name) => method_exists($job, $name) && is_callable([$job, $name]));
    }

    /**
     * Return the value of the job's method, or throw if that value means a failure.
     *
     * @param ?list<Task> $chunk the tasks that a resident worker was given at once
     */
    public static function call(object $job, Task $task, ?array $chunk = null): mixed
    {
        $hook = $task->step === 'run' ? null : self::hooks($job)[$task->step] ?? null;
        $value = match (true) {
            $hook !== null => self::withTask($job, $hook, $task),
            $task->step !== 'run' => null,
            method_exists($job, 'execute') => self::withPayload([$job, 'execute'], $task, $chunk),
            method_exists($job, 'run') => $chunk ? $job->run($chunk) : self::withTask($job, 'run', $task),
            is_callable($job) => self::withPayload($job, $task, $chunk),
            default => throw new \LogicException(
                get_debug_type($job) . ' needs a method execute($payload) or run($task)'
            ),
        };
        if ($value instanceof \Generator) {
            throw new \LogicException('the job is a generator, which would never run; return instead of yield');
        }
        return $value;
    }

    /** Throw if the job has hooks, and its command is not started for any. */
    public static function requireSteps(object $job, Task $task): void
    {
        if (!($hooks = self::hooks($job)) || getenv('QUEUED_STEPS') !== '') {
            return;
        }
        throw new MissingSteps(sprintf(
            'the hooks of %s (%s) would never be called; add steps = %s to [services.%s], or steps = ["run"] '
            . 'to do without them, and then reload the processor and retry the task',
            get_debug_type($job),
            implode(', ', $hooks),
            '["' . implode('", "', array_keys($hooks)) . '"]',
            "'$task->model'",
        ));
    }

    /** Give the payload as an array, unless the parameter's type asks for text or an object. */
    private static function withPayload(callable $function, Task $task, ?array $chunk): mixed
    {
        if ($chunk) {
            return $function(array_map(fn (Task $each): array => $each->payload, $chunk));
        }
        $parameter = (new \ReflectionFunction(\Closure::fromCallable($function)))->getParameters()[0] ?? null;
        return $function(match (ltrim((string) $parameter?->getType(), '?')) {
            'string' => $task->payloadText(),
            'object', 'stdClass' => Json::decode($task->payloadText(), asArray: false),
            default => $task->payload,
        });
    }

    private static function withTask(object $job, string $method, Task $task): mixed
    {
        $value = $job->$method($task);
        if ($value || $method === 'cleanup') {
            return $value;
        }
        $isOlder = self::isForOlderQueue(new \ReflectionMethod($job, $method), $task);
        if ($value !== false && !$isOlder) {
            return $value;
        }
        $message = get_debug_type($job) . "::$method returned " . json_encode($value);
        if ($value !== false) {
            $message .= ', which in a class for the older queue means that the work is not done; '
                . 'if it is, return true or declare the method as void';
        }
        // That queue repeated `run`, but never the hook.
        throw new ReturnedFalse($message, isFinal: $isOlder && $method !== 'run');
    }

    /** Tell whether a method that can return a value knows the task by the older queue's names. */
    private static function isForOlderQueue(\ReflectionMethod $method, Task $task): bool
    {
        $type = ltrim((string) ($method->getParameters()[0] ?? null)?->getType(), '?');
        $isAlias = $task instanceof $type && strcasecmp($type, Task::class) !== 0;
        return (string) $method->getReturnType() !== 'void' && ($isAlias || $task->usedOlderName);
    }
}

/** @internal Reads the tasks of a resident command, and runs each. */
final class Worker
{
    /** It is set only in the process that the processor has started. */
    public static ?self $current = null;

    private int $pid;
    /** @var resource */
    private $input;
    /** @var resource */
    private $output;
    /** The step that is running, and its last line once the job has ended. */
    private ?Exchange $exchange = null;
    private ?string $ending = null;
    /** Whether a job may have left a connection that the next one could not use. */
    private bool $isSpoilt = false;
    /** @var array<string, true> the models whose hooks have been reported */
    private array $reported = [];

    public function __construct(private string $inputPath, private string $outputPath)
    {
        $this->pid = getmypid();
        register_shutdown_function(fn () => $this->reportExit());
    }

    public function serve(callable $jobFor, ?callable $after): void
    {
        // The "e" keeps the pipes from the programs that a job starts.
        $this->input = fopen($this->inputPath, 're');
        $this->output = fopen($this->outputPath, 'ae');
        $this->write('{"ready":{"hooks":["child_tasks_completed","cleanup"]}}');
        while ($message = $this->read()) {
            $given = $message['chunk'] ?? [$message['task']];
            $this->exchange = $exchange = new Exchange($this, $given[0]['id']);
            $tasks = array_map(fn (array $columns): Task => new Task($columns, $exchange), $given);
            Task::$current = $tasks[0];
            $this->ending = $this->runJob($jobFor, $tasks[0], isset($message['chunk']) ? $tasks : null);
            if ($this->pid !== getmypid()) {
                exit; // A job has forked, and its child must not go on as a worker.
            }
            try {
                $after && $after();
            } catch (\Throwable $error) {
                // The job's outcome stands, but no other job may meet what was not reset.
                file_put_contents('php://stderr', "the after function has failed: $error\n");
                exit(1);
            }
            if ($this->isSpoilt) {
                exit; // The outcome is sent on the way out, and the database rolls back.
            }
            $exchange->end($this->ending);
            Task::$current = $this->exchange = $this->ending = null;
        }
    }

    /** Return the next message, or null at the end of the input. */
    public function read(): ?array
    {
        $line = '';
        // A signal's handler can interrupt the read.
        while (!str_ends_with($line, "\n") && !feof($this->input)) {
            $line .= fgets($this->input);
        }
        return str_ends_with($line, "\n") ? Json::decode($line) : null;
    }

    public function write(string $line): void
    {
        if ($this->pid !== getmypid()) {
            throw new \LogicException('a forked process cannot use the task; pass it the values that it needs');
        }
        for ($unsent = "$line\n"; $unsent !== ''; $unsent = substr($unsent, $count)) {
            $count = fwrite($this->output, $unsent) ?: exit(1);
        }
    }

    /** Run a step, and return the members of the line that ends it. */
    private function runJob(callable $jobFor, Task $task, ?array $chunk): string
    {
        $buffers = ob_get_level();
        try {
            $job = Step::build($jobFor($task->model));
            if (!isset($this->reported[$task->model])) {
                $this->exchange->ask($task->id, 'hooks', json_encode(array_keys(Step::hooks($job))));
                $this->reported[$task->model] = true;
            }
            $value = Step::call($job, $task, $chunk);
            $ending = $chunk && is_array($value) && $value === array_values($value)
                ? '"results":[' . implode(',', array_map(fn ($each) => '{' . $this->outcome($each) . '}', $value)) . ']'
                : Exchange::member(...Program::resultLine($value));
            $job = $value = null; // A destructor may have work left to do, and may fail.
            if (Connections::inTransaction()) {
                throw new OpenTransaction('the job left a transaction open, which is rolled back; commit it');
            }
            return $ending;
        } catch (\Throwable $error) {
            $this->isSpoilt = Connections::inTransaction() || Errors::isFromDatabase($error);
            return $this->exchange->failure($error);
        } finally {
            while (ob_get_level() > $buffers && ob_end_flush());
        }
    }

    private function outcome(mixed $value): string
    {
        return Exchange::member(...($value instanceof \Throwable ? Errors::line($value) : Program::resultLine($value)));
    }

    /** End the step that an `exit` or a fatal error has cut short. */
    private function reportExit(): void
    {
        if ($this->pid !== getmypid()) {
            return;
        }
        $fatal = Errors::fatal();
        if (!$this->exchange) {
            // PHP's settings may keep the error from both streams.
            if ($fatal && !ini_get('log_errors') && !ini_get('display_errors')) {
                file_put_contents('php://stderr', "$fatal\n");
            }
            return;
        }
        $error = ['message' => $fatal ?? 'the job ended the program before it returned'];
        $this->exchange->ask($this->exchange->firstId, 'exiting', 'true');
        $this->exchange->end($this->ending ?? Exchange::member('error', Json::lenient($error)));
    }
}

/** @internal Makes the calls of one step in a resident worker, and remembers what they have thrown. */
final class Exchange
{
    /** @var \WeakMap<\Throwable, int> the processor's number for each of those errors */
    private \WeakMap $numbers;
    private bool $hasEnded = false;

    public function __construct(private Worker $worker, public int $firstId)
    {
        $this->numbers = new \WeakMap();
    }

    public static function member(string $name, string $json): string
    {
        return "\"$name\":$json";
    }

    public function ask(int $id, string $name, string $json): mixed
    {
        return $this->valueOf($this->send($id, self::member($name, $json)));
    }

    public function checkpoint(int $id, string $call, \Closure $function): mixed
    {
        $answer = $this->send($id, self::member('checkpoint', $call));
        if (!isset($answer['proceed'])) {
            return $this->valueOf($answer);
        }
        [$thrown, $origin] = [null, ''];
        try {
            $outcome = Program::resultLine($function());
        } catch (Suspended $suspension) {
            throw $suspension;
        } catch (\Throwable $thrown) {
            [$outcome, $origin] = [['error', Errors::record($thrown)], $this->origin($thrown)];
        }
        $answer = $this->send($id, self::member('checkpoint_end', '{' . self::member(...$outcome) . '}') . $origin);
        return $this->valueOf($answer, $thrown);
    }

    /** Return the members of the line for what a job has thrown. */
    public function failure(\Throwable $error): string
    {
        return $error instanceof Suspended
            ? '"suspended":true'
            : self::member(...Errors::line($error)) . $this->origin($error);
    }

    public function end(string $members): void
    {
        $this->hasEnded = true;
        $this->worker->write("{\"task\":$this->firstId,$members}");
    }

    private function send(int $id, string $members): array
    {
        if ($this->hasEnded) {
            throw new \LogicException("task $id has ended, so it cannot be used; do not keep it for a later job");
        }
        $this->worker->write("{\"task\":$id,$members}");
        return $this->worker->read() ?? exit(1);
    }

    private function valueOf(array $answer, ?\Throwable $original = null): mixed
    {
        if (isset($answer['suspend'])) {
            throw new Suspended('the task is suspended; throw this on, or catch Exception rather than Throwable');
        }
        if (!isset($answer['error'])) {
            return $answer['value'];
        }
        $error = $original ?? Errors::rebuild($answer['error']);
        $this->numbers[$error] = $answer['error']['number'];
        throw $error;
    }

    /** Say which call's error this is, or has come from, so that a retry makes that call again. */
    private function origin(\Throwable $error): string
    {
        for ($each = $error; $each; $each = $each->getPrevious()) {
            if (isset($this->numbers[$each])) {
                return ',' . self::member($each === $error ? 'rethrows' : 'wraps', (string) $this->numbers[$each]);
            }
        }
        return '';
    }
}

/** @internal Describes errors to the processor, and makes errors from its descriptions. */
final class Errors
{
    private const FATAL = E_ERROR | E_PARSE | E_CORE_ERROR | E_COMPILE_ERROR | E_USER_ERROR;

    /** Return the name and the JSON of the line that ends a step with this error. */
    public static function line(\Throwable $error): array
    {
        if ($error instanceof Snooze) {
            return ['snooze', Json::lenient(['seconds' => $error->duration, 'limit' => $error->limit])];
        }
        return ['error', Json::lenient(self::summary($error) + [
            'trace' => $error instanceof Fail ? '' : (string) $error,
            'final' => $error instanceof Fail || ($error instanceof ReturnedFalse && $error->isFinal),
        ])];
    }

    /** Return the JSON from which a later run can rebuild what a checkpoint's function has thrown. */
    public static function record(\Throwable $error): string
    {
        return Json::lenient(self::describe($error));
    }

    public static function rebuild(array $described): \Throwable
    {
        ['type' => $type, 'message' => $message, 'data' => $data] = $described;
        if (!isset($data['class'])) {
            return match ($type) {
                'TaskFailed' => new TaskFailed($message, (object) $data),
                'WaitTimeout' => new WaitTimeout($message),
                'CheckpointError' => new CheckpointError($message),
                'Fail' => new Fail($message),
                'InvalidInput' => new \InvalidArgumentException($message),
                default => new \RuntimeException($message),
            };
        }
        try {
            $class = is_subclass_of($data['class'], \Throwable::class) ? $data['class'] : \RuntimeException::class;
            $error = (new \ReflectionClass($class))->newInstanceWithoutConstructor();
            foreach (array_intersect_key(self::properties($class), $data['properties'] ?? []) as $key => $property) {
                $property->setValue($error, $data['properties'][$key]);
            }
            if (isset($data['previous'])) {
                $previous = new \ReflectionProperty($error instanceof \Error ? \Error::class : \Exception::class, 'previous');
                PHP_VERSION_ID >= 80100 || $previous->setAccessible(true);
                $previous->setValue($error, self::rebuild($data['previous']));
            }
            return $class === $data['class'] ? $error : new \RuntimeException($message);
        } catch (\ReflectionException | \TypeError) {
            return new \RuntimeException($message); // Its class has changed since.
        }
    }

    /** Return the fatal error with which the program is ending, if any. */
    public static function fatal(): ?string
    {
        $error = error_get_last();
        if (!$error || !($error['type'] & self::FATAL)) {
            return null;
        }
        ini_set('memory_limit', '-1');
        return "{$error['message']} in {$error['file']}:{$error['line']}";
    }

    public static function isFromDatabase(?\Throwable $error): bool
    {
        $isOwn = $error instanceof \PDOException || $error instanceof \mysqli_sql_exception;
        return $isOwn || ($error && self::isFromDatabase($error->getPrevious()));
    }

    private static function describe(\Throwable $error): array
    {
        $data = ['class' => $error::class, 'properties' => []];
        foreach (self::properties($error::class) as $key => $property) {
            if ($property->isInitialized($error) && self::isPlain($property->getValue($error))) {
                $data['properties'][$key] = $property->getValue($error);
            }
        }
        if ($previous = $error->getPrevious()) {
            $data['previous'] = self::describe($previous);
        }
        return self::summary($error) + ['data' => $data];
    }

    private static function isPlain(mixed $value): bool
    {
        $json = json_encode($value, JSON_PRESERVE_ZERO_FRACTION | JSON_INVALID_UTF8_SUBSTITUTE);
        return $json !== false && (is_string($value) || json_decode($json, true) === $value);
    }

    private static function summary(\Throwable $error): array
    {
        return ['type' => preg_replace('/.*\\\\/', '', get_debug_type($error)), 'message' => $error->getMessage()];
    }

    /** @return array<string, \ReflectionProperty> all but PHP's private ones, such as the trace */
    private static function properties(string $class): array
    {
        $found = [];
        foreach ([$class, ...array_values(class_parents($class))] as $each) {
            foreach ((new \ReflectionClass($each))->getProperties() as $property) {
                $isInternal = $property->getDeclaringClass()->isInternal() && $property->isPrivate();
                if ($property->class === $each && !$property->isStatic() && !$isInternal) {
                    PHP_VERSION_ID >= 80100 || $property->setAccessible(true);
                    $found["$each::$property->name"] = $property;
                }
            }
        }
        return $found;
    }
}

/**
 * @internal Tells the processor how a program that was started for one step ends.
 *
 * `die("text")` exits with 0, so the exit code cannot show a success. The program therefore asks the
 * processor to expect a result, and writes that result as the very last thing that it does.
 */
final class Program
{
    private const NAMES_A_JOB = '/\bQueued\\\\(\{[^}]*\b)?(run|serve|succeed)\b|\b(use|namespace) Queued( as \w+)?;/i';

    public static bool $hasQueue = false;
    public static bool $hasTask = false;
    private static bool $hasFailed = false;
    private static ?self $current = null;
    private static array $lastObjects = [];

    public bool $isInJob = false;
    /** The line to write at the end, as a name and JSON, once the work has succeeded. */
    public ?array $result = null;
    private bool $expectsResult = false;

    private function __construct(private int $pid)
    {
        $previous = set_exception_handler(function (\Throwable $error) use (&$previous): void {
            $this->report($error);
            if ($previous) {
                $previous($error);
            }
            exit(255);
        });
        register_shutdown_function(function (): void {
            if ($this->pid === getmypid()) { // A forked child does not speak for the task.
                $this->reportFatalError();
                register_shutdown_function(fn () => $this->end()); // This goes after all others.
            }
        });
    }

    public static function current(): self
    {
        return self::$current?->pid === getmypid() ? self::$current : self::$current = new self(getmypid());
    }

    /** Return this program if the processor expects its result, and so not in one that a job starts. */
    public static function ofTask(): ?self
    {
        return self::$current?->expectsResult ? self::$current : null;
    }

    /** Take charge of a program that the processor has started, unless a parent process has done that. */
    public static function begin(): void
    {
        $path = getenv('QUEUED_OUTPUT');
        if ($path && $path !== getenv('QUEUED_PHP_LOADED') && @is_writable($path)) {
            // Libraries that start programs take the environment from any of the three.
            putenv('QUEUED_PHP_LOADED=' . $_SERVER['QUEUED_PHP_LOADED'] = $_ENV['QUEUED_PHP_LOADED'] = $path);
            if ($input = getenv('QUEUED_INPUT')) {
                Worker::$current = new Worker($input, $path);
                return;
            }
            self::write('expect_result', 'true');
            self::current()->expectsResult = true;
        }
    }

    /** Return the line for a result. One that cannot be stored is no failure, as the work is done. */
    public static function resultLine(mixed $result): array
    {
        try {
            return ['result', Json::encode('the result', $result)];
        } catch (\Throwable $error) {
            return ['unstorable_result', json_encode($error->getMessage(), JSON_INVALID_UTF8_SUBSTITUTE)];
        }
    }

    /** End the step with what the job has thrown. */
    public function report(\Throwable $error): void
    {
        if ($this->pid !== getmypid() || self::isProducer()) {
            file_put_contents('php://stderr', "$error\n");
            return;
        }
        self::endWith(...Errors::line($error));
    }

    /** Write a line that ends the step without a success. */
    public static function endWith(string $name, string $json): void
    {
        self::write($name, $json);
        self::$hasFailed = true;
    }

    public static function write(string $name, string $json): void
    {
        static $path;
        $path ??= getenv('QUEUED_OUTPUT');
        $line = "{\"$name\":$json}\n";
        if (file_put_contents($path, $line, FILE_APPEND | LOCK_EX) !== strlen($line)) {
            throw new \RuntimeException("cannot append to $path; free some disk space");
        }
    }

    /** Pass a fatal error on, because PHP's settings may keep it from both streams. */
    private function reportFatalError(): void
    {
        if (($message = Errors::fatal()) && !self::isProducer()) {
            self::endWith('error', Json::lenient(['message' => $message]));
        }
    }

    private function end(): void
    {
        if (self::$hasFailed) {
            return;
        }
        if ($this->isInJob) {
            file_put_contents('php://stderr', "the job ended the program before it returned\n");
            exit(255);
        }
        if ($this->result) {
            // PHP destroys objects in order of creation, so one that is made meanwhile comes last.
            self::onDestruction(fn () => self::onDestruction(fn () => self::write(...$this->result)));
        } elseif ($this->expectsResult && self::isProducer()) {
            self::write('expect_result', 'false');
        } else {
            $remedy = 'a script that loads queued.php must reach Queued\run() or Queued\succeed()';
            file_put_contents('php://stderr', "$remedy\n");
        }
    }

    private static function onDestruction(\Closure $call): void
    {
        self::$lastObjects[] = new class ($call) {
            public function __construct(private \Closure $call)
            {
            }

            public function __destruct()
            {
                ($this->call)();
            }
        };
    }

    /**
     * Tell whether the script has loaded this file only to add tasks, so that its exit code counts.
     *
     * PHP cannot tell `die` from a script's end, so only the source shows whether a job was to follow.
     */
    private static function isProducer(): bool
    {
        if (!self::$hasQueue || self::$hasTask) {
            return false;
        }
        foreach (array_diff(get_included_files(), [__FILE__]) as $file) {
            if (preg_match(self::NAMES_A_JOB, (string) @file_get_contents($file))) {
                return false;
            }
        }
        return true;
    }
}

/** @internal Writes and reads JSON without losing any part of a value. */
final class Json
{
    private const MAX_BYTES = 8 * 1024 * 1024;
    private const MAX_DEPTH = 100;
    /** The classes of PHP's own whose whole state shows in their properties, and in a subclass's. */
    private const TRANSPARENT = ['stdClass', 'DateTime', 'DateTimeImmutable', 'DateTimeZone'];

    public static function encode(string $name, mixed $value): string
    {
        // Another precision rounds floats. Some hosts forbid ini_set, so it is called only then.
        $precision = ini_get('serialize_precision') === '-1' ? false : ini_set('serialize_precision', '-1');
        try {
            $flags = JSON_THROW_ON_ERROR | JSON_PRESERVE_ZERO_FRACTION | JSON_UNESCAPED_SLASHES | JSON_UNESCAPED_UNICODE;
            $json = json_encode(self::plain($value, $name, 1), $flags);
        } catch (\JsonException $error) {
            throw new \InvalidArgumentException("$name cannot be stored as JSON: {$error->getMessage()}");
        } finally {
            if ($precision !== false) {
                ini_set('serialize_precision', $precision);
            }
        }
        if (strlen($json) > self::MAX_BYTES) {
            throw new \InvalidArgumentException(
                "$name is larger than the limit of 8 MiB; store the data elsewhere and pass its name"
            );
        }
        return $json;
    }

    public static function encodeObject(string $name, array|object $value): string
    {
        $json = self::encode($name, $value);
        if ($json !== '[]' && $json[0] !== '{') {
            throw new \InvalidArgumentException("$name needs keys, as in ['order' => 7]");
        }
        return $json === '[]' ? '{}' : $json;
    }

    /** Encode a value whose text need not be valid UTF-8. */
    public static function lenient(mixed $value): string
    {
        return json_encode($value, JSON_THROW_ON_ERROR | JSON_INVALID_UTF8_SUBSTITUTE | JSON_PRESERVE_ZERO_FRACTION);
    }

    /** Return a JSON object whose values are already encoded. */
    public static function join(array $encoded): string
    {
        $members = array_map(fn ($key, $json) => json_encode("$key") . ":$json", array_keys($encoded), $encoded);
        return '{' . implode(',', $members) . '}';
    }

    /** Decode JSON. A number that PHP would round becomes a string with all of its digits. */
    public static function decode(string $json, bool $asArray = true): mixed
    {
        if (preg_match('/[\d.]{17}/', $json)) {
            $json = preg_replace_callback(
                '/"[^"]*+"(*SKIP)(*FAIL)|-?[\d.]{17,}+(?:e[-+]?\d+)?/i',
                fn ($found) => self::isRounded($found[0]) ? "\"$found[0]\"" : $found[0],
                strtr($json, ['\\\\' => '\u005c', '\"' => '\u0022']), // Each quote is then a string's end.
            );
        }
        return json_decode($json, $asArray, flags: JSON_THROW_ON_ERROR);
    }

    private static function isRounded(string $number): bool
    {
        $value = json_decode($number);
        if (!strpbrk($number, '.eE')) {
            return !is_int($value);
        }
        $digits = fn (string $text) => trim(preg_replace('/e.*|\D/i', '', $text), '0');
        $given = $digits($number);
        // A float is written with as few digits as identify it, or with a fixed number of them.
        $fixed = sprintf('%.*e', min(max(strlen($given), 1), 17) - 1, $value);
        return $given !== $digits($fixed) && $given !== $digits(self::encode('a number', $value));
    }

    /** Return the value as arrays, stdClass objects and scalars, or throw if that loses anything. */
    private static function plain(mixed $value, string $path, int $depth): mixed
    {
        if ($value instanceof \JsonSerializable && ($form = $value->jsonSerialize()) !== $value) {
            self::checkDepth($depth - 1);
            return self::plain($form, $path, $depth + (int) ($form instanceof \JsonSerializable));
        }
        if ($value instanceof \UnitEnum) {
            return $value->value ?? throw new \JsonException("$path is an enum without a value; pass its name");
        }
        if (is_object($value)) {
            return (object) self::plain(self::properties($value, $path), $path, $depth);
        }
        if (!is_array($value)) {
            return match (true) {
                is_string($value) && !preg_match('//u', $value) =>
                    throw new \JsonException("$path is not UTF-8; convert it, or use base64_encode"),
                is_float($value) && !is_finite($value) => throw new \JsonException("$path is NAN or INF"),
                $value !== null && !is_scalar($value) => throw new \JsonException("$path is a resource"),
                default => $value,
            };
        }
        self::checkDepth($depth);
        $items = [];
        foreach ($value as $key => $item) {
            $items[$key] = self::plain($item, "{$path}[$key]", $depth + 1);
        }
        return $items;
    }

    private static function properties(object $object, string $path): array
    {
        $problem = "$path is a " . get_debug_type($object);
        $remedy = 'pass an array, or implement JsonSerializable';
        foreach ([$object::class, ...array_values(class_parents($object))] as $class) {
            // A subclass of ArrayObject shows its items in place of its properties.
            $isTransparent = in_array($class, self::TRANSPARENT, true) || $object::class === 'ArrayObject';
            if (!$isTransparent && (new \ReflectionClass($class))->isInternal()) {
                throw new \JsonException("$problem, whose content would be lost; $remedy");
            }
        }
        $properties = (array) $object;
        foreach (array_keys($properties) as $key) {
            if (str_starts_with("$key", "\0")) {
                $name = substr(strrchr($key, "\0"), 1);
                throw new \JsonException("$problem, whose property \$$name is not public and would be lost; $remedy");
            }
        }
        return $properties;
    }

    private static function checkDepth(int $depth): void
    {
        if ($depth > self::MAX_DEPTH) {
            throw new \JsonException('it contains itself, or is nested deeper than the limit of 100; flatten it');
        }
    }
}

Program::begin();
