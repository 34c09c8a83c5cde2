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
     * @param bool|string $limit whether to close the task's limits for as long, or the name of one to close
     */
    public function __construct(public int|float|string $duration, public bool|string $limit = false)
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
        Program::$hasQueue = true;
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
     * Add a task. Return its id, or that of the model's task that holds its unique_key.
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
                return $this->holderOnMysql($values) ?: $this->insert($values);
            }
            do {
                // The holder can be deleted between the two statements; then the key is free.
                $id = $this->insert($values) ?: $this->holderOf($values);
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
        if ($name === 'payload' || $name === 'meta_data') {
            // All ASCII, so that the connection's character set does not matter.
            return ['?', Json::encodeObject($name, $value, flags: 0)];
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
 * Each column is a property, as in `$task->payload`, `$task->meta_data` and `$task->child_failed`.
 * So are `step` and `child_counts`.
 */
final class Task
{
    private static ?self $current = null;

    /** @internal Whether the job has called a method that only older job classes use. */
    public bool $usedOlderName = false;

    private function __construct(private array $columns)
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
        Program::$hasTask = true;
        return self::$current ??= new self(
            ['step' => getenv('QUEUED_STEP')] + Json::decode(file_get_contents(getenv('QUEUED_TASK'))),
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
        $child = ['model' => Json::encode('model', $model), 'payload' => Json::encodeObject('payload', $payload)];
        foreach ($options as $name => $value) {
            $value = $value instanceof \DateTimeInterface ? $value->format('Y-m-d\TH:i:s.vP') : $value;
            $child[$name] = Json::encode((string) $name, $value);
        }
        Program::write('add_child', Json::join($child));
    }

    /** Set one key of this task's meta_data, or of its root's. It stays if the trial fails. */
    public function updateMeta(string $key, mixed $value, bool $root = false): void
    {
        $json = Json::encode('meta_data', $value);
        $update = ['key' => Json::encode('the key', $key), 'value' => $json, 'root' => json_encode($root)];
        Program::write('update_meta', Json::join($update));
        $this->columns['meta_data'][$key] = Json::decode($json);
    }

    /** Report progress, which `queue show` and the dashboard display. */
    public function progress(int|float $done, int|float|null $total = null): void
    {
        Program::write('progress', Json::encode('progress', ['done' => $done, 'total' => $total]));
    }

    /** Send a message through the broker, if this step succeeds. */
    public function publish(string $routingKey, mixed $body): void
    {
        $key = Json::encode('the routing key', $routingKey);
        $message = ['routing_key' => $key, 'body' => Json::encode('body', $body)];
        Program::write('publish', Json::join($message));
    }

    /** Run the task again later, without using up a trial. Under `run`, throw Snooze instead. */
    public function snooze(int|float|string $duration, bool|string $limit = false): void
    {
        Program::endWith('snooze', ['seconds' => $duration, 'limit' => $limit]);
    }

    /** Fail the task for good. Under `run`, throw Fail instead. */
    public function fail(string $reason): void
    {
        Program::endWith('fail', $reason);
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
        $result = Program::resultLine(Step::call($job ?? $task->model, $task));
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

/** @internal Calls a job's method for one step of a task. */
final class Step
{
    private const HOOKS = ['child_tasks_completed' => 'childTasksCompleted', 'cleanup' => 'cleanup'];

    /** Return the value of the job's method, or throw if that value means a failure. */
    public static function call(object|string $job, Task $task): mixed
    {
        $job = is_string($job) ? new $job() : $job;
        $hooks = array_filter(self::HOOKS, fn ($name) => method_exists($job, $name) && is_callable([$job, $name]));
        if ($hooks && getenv('QUEUED_STEPS') === '') {
            throw self::missingSteps($job, $hooks, $task);
        }
        $value = match (true) {
            isset($hooks[$task->step]) => self::withTask($job, $hooks[$task->step], $task),
            $task->step !== 'run' => null,
            method_exists($job, 'execute') => self::withPayload([$job, 'execute'], $task),
            method_exists($job, 'run') => self::withTask($job, 'run', $task),
            is_callable($job) => self::withPayload($job, $task),
            default => throw new \LogicException(
                get_debug_type($job) . ' needs a method execute($payload) or run($task)'
            ),
        };
        if ($value instanceof \Generator) {
            throw new \LogicException('the job is a generator, which would never run; return instead of yield');
        }
        return $value;
    }

    private static function missingSteps(object $job, array $hooks, Task $task): MissingSteps
    {
        return new MissingSteps(sprintf(
            'the hooks of %s (%s) would never be called; add steps = %s to [services.%s], or steps = ["run"] '
            . 'to do without them, and then reload the processor and retry the task',
            get_debug_type($job),
            implode(', ', $hooks),
            '["' . implode('", "', array_keys($hooks)) . '"]',
            "'$task->model'",
        ));
    }

    /** Give the payload as an array, unless the parameter's type asks for text or an object. */
    private static function withPayload(callable $function, Task $task): mixed
    {
        $parameter = (new \ReflectionFunction(\Closure::fromCallable($function)))->getParameters()[0] ?? null;
        return $function(match (ltrim((string) $parameter?->getType(), '?')) {
            'string' => rtrim(stream_get_contents(STDIN)),
            'object', 'stdClass' => Json::decode(stream_get_contents(STDIN), asArray: false),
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

/**
 * @internal Tells the processor how this program ends.
 *
 * `die("text")` exits with 0, so the exit code cannot show a success. The program therefore asks the
 * processor to expect a result, and writes that result as the very last thing that it does.
 */
final class Program
{
    private const FATAL_ERRORS = E_ERROR | E_PARSE | E_CORE_ERROR | E_COMPILE_ERROR | E_USER_ERROR;
    private const NAMES_A_JOB = '/\bQueued\\\\(\{[^}]*\b)?(run|succeed)\b|\b(use|namespace) Queued( as \w+)?;/i';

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

    /** In a task, have the processor expect a result, unless a parent process has done that. */
    public static function begin(): void
    {
        $path = getenv('QUEUED_OUTPUT');
        if ($path && $path !== getenv('QUEUED_PHP_LOADED') && @is_writable($path)) {
            // Libraries that start programs take the environment from any of the three.
            putenv('QUEUED_PHP_LOADED=' . $_SERVER['QUEUED_PHP_LOADED'] = $_ENV['QUEUED_PHP_LOADED'] = $path);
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
        if ($error instanceof Snooze) {
            self::endWith('snooze', ['seconds' => $error->duration, 'limit' => $error->limit]);
            return;
        }
        self::endWith('error', [
            'type' => preg_replace('/.*\\\\/', '', get_debug_type($error)),
            'message' => $error->getMessage(),
            'trace' => $error instanceof Fail ? '' : (string) $error,
            'final' => $error instanceof Fail || ($error instanceof ReturnedFalse && $error->isFinal),
        ]);
    }

    /** Write a line that ends the step without a success. Its text need not be valid UTF-8. */
    public static function endWith(string $name, string|array $value): void
    {
        self::write($name, json_encode($value, JSON_THROW_ON_ERROR | JSON_INVALID_UTF8_SUBSTITUTE));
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
        $error = error_get_last();
        if ($error && $error['type'] & self::FATAL_ERRORS) {
            ini_set('memory_limit', '-1');
            $message = "{$error['message']} in {$error['file']}:{$error['line']}";
            if (!self::isProducer()) {
                self::endWith('error', ['message' => $message]);
            }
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

    public static function encode(string $name, mixed $value, int $flags = JSON_UNESCAPED_UNICODE): string
    {
        // Another precision rounds floats. Some hosts forbid ini_set, so it is called only then.
        $precision = ini_get('serialize_precision') === '-1' ? false : ini_set('serialize_precision', '-1');
        try {
            $flags |= JSON_THROW_ON_ERROR | JSON_PRESERVE_ZERO_FRACTION | JSON_UNESCAPED_SLASHES;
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

    public static function encodeObject(string $name, array|object $value, int $flags = JSON_UNESCAPED_UNICODE): string
    {
        $json = self::encode($name, $value, $flags);
        if ($json !== '[]' && $json[0] !== '{') {
            throw new \InvalidArgumentException("$name needs keys, as in ['order' => 7]");
        }
        return $json === '[]' ? '{}' : $json;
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
