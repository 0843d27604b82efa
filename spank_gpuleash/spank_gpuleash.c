/* The SPANK entry points. Every callback succeeds: housekeeping must never fail a launch. */
#include "gpuleash.h"

#include <strings.h>

SPANK_PLUGIN(gpuleash, 1)

static const char *const WORDS[] = {[AT_STEP] = "step", [AT_JOB] = "job", [AT_RANK] = "rank"};
static int by_option = -1;

static int meaning(const char *word)
{
	for (int at = AT_STEP; word && at <= AT_RANK; at++) {
		if (!strcasecmp(word, WORDS[at]))
			return at;
	}
	return -1;
}

static int parse_option(int value, const char *argument, int remote)
{
	(void)value;
	if ((by_option = meaning(argument)) >= 0 || remote)
		return 0;
	slurm_error("gpuleash: --gpuleash takes job, step or rank");
	return -1;
}

static struct spank_option option = {
	.name = "gpuleash",
	.arginfo = "job|step|rank",
	.usage = "job: let GPU processes that a step leaves behind live until the job ends. "
		 "rank: end a dead rank's workers while its step runs on",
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
	return (by_option < 0 ? meaning(variable) : by_option) == AT_RANK ? AT_RANK : AT_STEP;
}

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	char value[8] = "";

	/* Options reach later steps only through the environment, which `srun --jobid` and `env -i` lose.
	 * This reaches the Prolog on every node, as SPANK_GPULEASH. */
	if (spank_context() == S_CTX_ALLOCATOR && asked_for(getenv("GPULEASH")) == AT_JOB)
		spank_job_control_setenv(spank, "GPULEASH", "job", 1);
	if (spank_context() != S_CTX_REMOTE)
		return 0;
	if (spank_getenv(spank, "GPULEASH", value, sizeof(value)) != ESPANK_SUCCESS)
		value[0] = '\0';
	for (int i = 0; i < argc; i++) {
		if (!strncmp(argv[i], "hooks=/", 7)) {
			step_begin(spank, argv[i] + 6, asked_for(value));
			break;
		}
	}
	return 0;
}

int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	step_mark_task(spank);
	return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	step_start_task(spank);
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
