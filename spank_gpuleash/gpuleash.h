/* The shim's shared state. It marks tasks, keeps records and starts the hooks. Python decides and kills. */
#ifndef GPULEASH_H
#define GPULEASH_H

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include <slurm/spank.h>

#define STATE_DIR "/run/gpuleash"
#define SETTINGS_FILE "/etc/slurm/gpuleash.conf"

/* A mark is 11 bits of tag, 36 random bits for the step and 16 for the task. model.py reads the same. */
#define MARK_TAG 0x67cULL
#define MARK_RANDOM_BITS 36
#define MARK_TASK_BITS 16

/* Slurm copies slurmstepd's errors to the user's stderr, where the node's troubles do not belong. */
#define note_failure(phase, action) slurm_verbose("gpuleash: %s: cannot %s: %s", phase, action, strerror(errno))

#define MOST_FAILURES 1024

enum reap_at { AT_STEP, AT_JOB, AT_RANK };

/* Times are milliseconds of CLOCK_BOOTTIME, the clock of /proc/PID/stat. */
struct step {
	uint64_t id; /* A mark without its task bits. */
	uint32_t job, number, tasks;
	uid_t uid;
	pid_t stepd, session;
	unsigned long long stepd_start;
	char node[128], socket[128], space[80];
	char gpus[512], partition[128], user[256], array[32];
	char output[PATH_MAX]; /* The file that a batch script has as its stderr. */
	int64_t born, ended;
	bool keep;        /* Its leftovers belong to the job. */
	bool by_rank;     /* It asked for ReapAt=rank. */
	bool interactive; /* A task has a terminal. */
	int64_t signals[NSIG]; /* When Slurm last sent each. */
	char orphans[4096];    /* The pids that had left slurmstepd's tree just before Slurm's SIGTERM, if known. */
	int failed;
	struct failure {
		int task, status;
		int64_t time;
		bool unswept;
	} failures[MOST_FAILURES];
};

/* What the last hook made of the settings file. */
struct settings {
	enum { MODE_UNKNOWN, MODE_OFF, MODE_AUDIT, MODE_ENFORCE } mode;
	int grace_ms;
	bool by_rank;
};

/* What the kernel had handed out when the step began. */
struct births {
	long last_pid;
	unsigned long long forks;
};

/* step.c: the callbacks inside slurmstepd. */
void step_begin(spank_t spank, const char *hook_dir, enum reap_at asked);
void step_mark_task(spank_t spank);
void step_start_task(spank_t spank);
void step_task_exited(spank_t spank);
void step_finish(void);

/* node.c: small facts from /proc and from slurmstepd. */
int64_t now_ms(void);
ssize_t read_text(const char *path, char *text, size_t size);
unsigned long long start_time_of(pid_t pid);
bool describe_space(char *space, size_t size);
void find_step_socket(struct step *step);
void close_fds_from(int first);
pid_t fork_unseen(void);

/* record.c: files under STATE_DIR. */
struct settings read_settings(const char *partition);
bool record_write(const struct step *step);
void record_remove(const struct step *step);
bool may_have_to_wait(const struct step *step);
bool job_has_other_records(const struct step *step);

/* births.c: the proof that a short step left nothing. */
void births_note(struct births *births);
bool births_lack_mark(const struct births *births, uint64_t mark, int ignored_bits);

/* hook.c: starting Python. */
int hook_start(const char *script, const char *moment, const struct step *step, const char *tasks, int wait_ms,
	       int lines);
void hook_wait(int done, int64_t deadline);

/* canary.c: the children that show what Slurm sends the tasks. */
bool canaries_start(void);
int canary_fd(void);
bool canary_has_more(void);
bool canaries_saw_slurm(void);
void canaries_stop(void);

/* watch.c: the thread that listens to the canary, to the tasks and to the hooks. */
struct note {
	enum { NOTE_TERMINAL, NOTE_OUTPUT, NOTE_FAILURE } kind;
	char text[PIPE_BUF - sizeof(int)];
};
struct watch_events {
	void (*signalled)(int signal);
	void (*killed)(void);
	void (*noted)(const struct note *note);
	int (*sweep_failures)(void); /* Returns what hook_start does. */
};
bool watch_start(const struct watch_events *events, bool with_canary);
int watch_lines_fd(void);
void watch_send(const struct note *note);
void watch_lock(void);
void watch_unlock(void);
void watch_retire_canary(void);
void watch_stop(void);

#endif
