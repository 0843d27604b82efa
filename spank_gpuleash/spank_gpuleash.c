/* The SPANK entry points. Every callback succeeds: housekeeping must never fail a launch. */
#include "gpuleash.h"

#include <strings.h>

SPANK_PLUGIN(gpuleash, 1)

#define VARIABLE "GPULEASH"
#define CARRIER "SLURM_GPULEASH" /* --export=NONE passes on only the variables that begin with SLURM. */

const char *const REAP_AT_WORDS[] = {[AT_STEP] = "step", [AT_JOB] = "job", [AT_RANK] = "rank", [AT_PARENT] = "parent"};
static int by_option = -1;

static int meaning(const char *word)
{
	for (int at = AT_STEP; word && at <= AT_PARENT; at++) {
		if (!strcasecmp(word, REAP_AT_WORDS[at]))
			return at;
	}
	return -1;
}

static int parse_option(int value, const char *argument, int remote)
{
	(void)value;
	if ((by_option = meaning(argument)) >= 0 || remote)
		return 0;
	slurm_error("gpuleash: --gpuleash takes job, step, rank or parent");
	return -1;
}

static struct spank_option option = {
	.name = "gpuleash",
	.arginfo = "job|step|rank|parent",
	.usage = "job: let GPU processes that a step leaves behind live until the job ends. "
		 "rank: end a dead rank's workers while its step runs on. "
		 "parent: end whatever loses its parent and pins a GPU. "
		 "The variable GPULEASH does the same",
	.has_arg = 1,
	.cb = parse_option,
};

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	spank_context_t context = spank_context();

	(void)argc, (void)argv;
	if (context == S_CTX_LOCAL || context == S_CTX_ALLOCATOR || context == S_CTX_REMOTE)
		spank_option_register(spank, &option);
	return 0;
}

/* Of the option and the variable, a wish to keep processes wins. */
static enum reap_at asked_for(const char *variable)
{
	if (by_option == AT_JOB || meaning(variable) == AT_JOB)
		return AT_JOB;
	if (by_option >= 0)
		return by_option;
	return meaning(variable) < 0 ? AT_STEP : (enum reap_at)meaning(variable);
}

/* In srun, sbatch or salloc. */
static void send_wish(spank_t spank)
{
	const char *variable = getenv(VARIABLE);

	if (meaning(variable) < 0)
		unsetenv(CARRIER);
	else
		setenv(CARRIER, variable, 1);
	/* Options reach later steps only through the environment, which `srun --jobid` and `env -i` lose.
	 * This reaches the Prolog on every node, as SPANK_GPULEASH. */
	if (spank_context() == S_CTX_ALLOCATOR && asked_for(variable) == AT_JOB)
		spank_job_control_setenv(spank, VARIABLE, "job", 1);
}

/* In slurmstepd. The tasks get the variable as if it had been exported, for the steps that they start. */
static enum reap_at receive_wish(spank_t spank)
{
	char value[8];

	if (spank_getenv(spank, CARRIER, value, sizeof(value)) == ESPANK_SUCCESS) {
		spank_setenv(spank, VARIABLE, value, 0);
		spank_unsetenv(spank, CARRIER);
	}
	return asked_for(spank_getenv(spank, VARIABLE, value, sizeof(value)) == ESPANK_SUCCESS ? value : NULL);
}

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	if (spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR)
		send_wish(spank);
	if (spank_context() != S_CTX_REMOTE)
		return 0;
	for (int i = 0; i < argc; i++) {
		if (!strncmp(argv[i], "hooks=/", 7)) {
			step_begin(spank, argv[i] + 6, receive_wish(spank));
			break;
		}
	}
	return 0;
}

int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	task_mark(spank);
	return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	task_start(spank);
	return 0;
}

int slurm_spank_task_exit(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	step_task_exited(spank);
	return 0;
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
	(void)spank, (void)argc, (void)argv;
	step_finish();
	return 0;
}
