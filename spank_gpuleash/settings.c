/* The settings, as the last hook passed them on in STATE_DIR/shim. shim_settings.py writes it. */
#include "gpuleash.h"

#include <sys/stat.h>

static char text[1 << 17];

/* The same as settings_file.stamps. */
static bool has_stamp(const char *path, const char *stamp)
{
	char current[96] = "none";
	struct stat info;

	if (!stat(path, &info))
		snprintf(current, sizeof(current), "%llu.%lld.%lld", (unsigned long long)info.st_ino,
			 (long long)info.st_size, info.st_ctim.tv_sec * 1000000000LL + info.st_ctim.tv_nsec);
	return !strcmp(current, stamp);
}

/* Each place where settings may be has a line `file.N=STAMP PATH`. */
static bool files_are_unchanged(void)
{
	char key[24], value[PATH_MAX + 96], *path;

	for (int number = 0;; number++) {
		snprintf(key, sizeof(key), "file.%d", number);
		if (!record_field(text, key, value, sizeof(value)))
			return number > 0;
		if (!(path = strchr(value, ' ')))
			return false;
		*path++ = '\0';
		if (!has_stamp(path, value))
			return false;
	}
}

static enum mode mode_named(const char *word)
{
	static const char *const WORDS[] = {[MODE_OFF] = "off", [MODE_AUDIT] = "audit", [MODE_WARN] = "warn",
					    [MODE_ENFORCE] = "enforce"};

	for (enum mode mode = MODE_OFF; mode <= MODE_ENFORCE; mode++) {
		if (!strcmp(word, WORDS[mode]))
			return mode;
	}
	return MODE_AUDIT;
}

/* From the lines `in.PARTITION=MODE REAP_AT WAIT_MS` and `exempt.PARTITION=ENTRIES`. The general ones have no name. */
static struct settings settings_in(const char *partition)
{
	struct settings settings = {.mode = MODE_UNKNOWN};
	char key[160], value[64], mode[16], reap_at[16];

	snprintf(key, sizeof(key), "in.%s", partition);
	if (record_field(text, key, value, sizeof(value)) &&
	    sscanf(value, "%15s %15s %d", mode, reap_at, &settings.wait_ms) == 3) {
		settings.mode = mode_named(mode);
		settings.by_rank = !strcmp(reap_at, "rank") || !strcmp(reap_at, "parent");
	}
	snprintf(key, sizeof(key), "exempt.%s", partition);
	if (!record_field(text, key, settings.exempt, sizeof(settings.exempt)))
		strcpy(settings.exempt, EXEMPT_ANYONE);
	return settings;
}

static void add_exempt(struct settings *settings, const char *entries)
{
	size_t length = strlen(settings->exempt), room = sizeof(settings->exempt) - length;

	if (entries[0] && (size_t)snprintf(settings->exempt + length, room, ",%s", entries) >= room)
		strcpy(settings->exempt, EXEMPT_ANYONE);
}

/* Only what every partition allows. */
static struct settings gentlest_settings(void)
{
	struct settings gentlest = settings_in("");
	char partition[128];

	for (const char *line = strstr(text, "\nin."); line; line = strstr(line + 1, "\nin.")) {
		struct settings other;

		if (sscanf(line, "\nin.%127[^=]", partition) != 1)
			continue;
		other = settings_in(partition);
		if (other.mode < gentlest.mode)
			gentlest.mode = other.mode;
		if (other.wait_ms > gentlest.wait_ms)
			gentlest.wait_ms = other.wait_ms;
		gentlest.by_rank = gentlest.by_rank && other.by_rank;
		add_exempt(&gentlest, other.exempt);
	}
	return gentlest;
}

/* The mode is MODE_UNKNOWN if a hook has to read the settings again. `partition` is empty if it is unknown. */
struct settings read_settings(const char *partition)
{
	struct settings own;

	if (!only_root_writes(STATE_DIR) || read_text(STATE_DIR "/shim", text, sizeof(text)) <= 0 ||
	    strncmp(text, "version=1\n", 10) || !strstr(text, "\nend\n") || !files_are_unchanged())
		return (struct settings){.mode = MODE_UNKNOWN};
	if (!partition[0])
		return gentlest_settings();
	own = settings_in(partition);
	return own.mode == MODE_UNKNOWN ? settings_in("") : own;
}
