# The long chaos run: 10,000 faults, in parts. Each part is a target, such as chaos-mariadb-4,
# whose number is its seed. It writes its summary to a file of that name in .chaos.

# The short parts come last, so that no long one is left to run alone.
CHAOS_PARTS := $(addprefix chaos-, \
	postgresql-1 mariadb-2 postgresql-3 \
	mariadb-4 postgresql-5 postgresql-6 \
	mariadb-7 postgresql-8 postgresql-9 \
	sqlite-10 sqlite-11)
# Three parts keep two cores busy.
CHAOS_JOBS ?= 3

# A fault costs the most on SQLite, where most of them make a process start again.
CHAOS_postgresql := --faults 1200 --tasks 4000 --interval 0.4
CHAOS_mariadb := --faults 700 --tasks 3500 --interval 0.6
CHAOS_sqlite := --faults 350 --tasks 3000 --interval 0.8

# One part on each database sends events.
chaos-mariadb-2 chaos-postgresql-3 chaos-sqlite-10: BROKER = --broker

.PHONY: chaos-long chaos-prepare $(CHAOS_PARTS)

chaos-long:
	$(MAKE) --jobs $(CHAOS_JOBS) --keep-going $(CHAOS_PARTS)

chaos-prepare: .venv/installed-test
	.venv/bin/python -m compileall -q queued tests/chaos
	@mkdir -p .chaos

$(CHAOS_PARTS): NAME = $(subst -, ,$*)
$(CHAOS_PARTS): DATABASE = $(firstword $(NAME))
$(CHAOS_PARTS): chaos-%: chaos-prepare
	.venv/bin/python -m tests.chaos --database $(DATABASE) --seed $(lastword $(NAME)) \
		$(CHAOS_$(DATABASE)) --work-seconds 3 --producers 2 $(BROKER) \
		$(ARGS) > .chaos/$*.txt 2>&1
