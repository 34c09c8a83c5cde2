# The service `command`, run by bash. It does what `plain` does in services.py.

read -r payload

# Set the variable $1 to that number in the payload, or to 0.
read_number() {
    local pattern="\"$1\": ?([0-9.]+)"
    [[ $payload =~ $pattern ]]
    printf -v "$1" %s "${BASH_REMATCH[1]:-0}"
}

note() {
    echo "[\"$1\",$QUEUED_TASK_ID,\"run\",$QUEUED_TRIAL,$CHAOS_WORKER$2]" >>"$CHAOS_JOURNAL"
}

read_number beats
read_number hangs
read_number raises

note start ",$CHAOS_PROCESSOR,$CHAOS_SHARED"
while ((QUEUED_TRIAL <= hangs || beats-- > 0)); do
    sleep 0.05
    note beat
done
if ((QUEUED_TRIAL <= raises)); then
    note raise
    exit 1
fi
note return
echo "$QUEUED_TRIAL"
