/* Whom ExemptUsers means, as the hooks read it: a name, a uid, @group or @gid. What cannot be told counts as exempt. */
#include "gpuleash.h"

#include <grp.h>
#include <pwd.h>

#define LOOKUP_MS 500 /* The step's launch waits this long for the directory service. */

struct user {
	const char *entries; /* Those of ExemptUsers, with commas. */
	uid_t uid;
	char name[256]; /* Empty if the node cannot look the user up. */
	gid_t own_gid, job_gid, *gids;
	int gid_count;
};

static bool is_number(const char *text)
{
	return text[strspn(text, "0123456789")] == '\0';
}

/* After a look-up that found nothing: whether that was the directory's answer, and not its failure. */
static bool is_absent(void)
{
	return errno == 0 || errno == ENOENT || errno == ESRCH;
}

static bool has_gid(const struct user *user, unsigned long long gid)
{
	for (int i = 0; i < user->gid_count; i++) {
		if (user->gids[i] == gid)
			return true;
	}
	return gid == user->own_gid || gid == user->job_gid;
}

static bool may_be_named(const struct user *user, const char *name)
{
	const struct passwd *named;

	if (is_number(name))
		return strtoull(name, NULL, 10) == user->uid;
	errno = 0;
	if ((named = getpwnam(name)))
		return named->pw_uid == user->uid;
	return !is_absent() || !user->name[0] || !strcmp(name, user->name);
}

static bool may_be_in_group(const struct user *user, const char *name)
{
	const struct group *group;

	if (!user->name[0] || (is_number(name) && has_gid(user, strtoull(name, NULL, 10))))
		return true;
	errno = 0;
	if (!(group = is_number(name) ? getgrgid(strtoull(name, NULL, 10)) : getgrnam(name)))
		return !is_absent();
	for (char **member = group->gr_mem; *member; member++) {
		if (!strcmp(*member, user->name))
			return true;
	}
	return has_gid(user, group->gr_gid);
}

static int64_t no_entry_means(void *question)
{
	struct user *user = question;
	const struct passwd *account = getpwuid(user->uid);
	char *entries = strdupa(user->entries), *rest;

	user->own_gid = account ? account->pw_gid : user->job_gid;
	snprintf(user->name, sizeof(user->name), "%s", account ? account->pw_name : "");
	for (char *entry = strtok_r(entries, ",", &rest); entry; entry = strtok_r(NULL, ",", &rest)) {
		if (entry[0] == '@' ? may_be_in_group(user, entry + 1) : may_be_named(user, entry))
			return false;
	}
	return true;
}

bool surely_not_exempt(spank_t spank, uid_t uid, const char *entries)
{
	struct user user = {.entries = entries, .uid = uid};

	if (!entries[0])
		return true;
	if (strstr(entries, EXEMPT_ANYONE) || spank_get_item(spank, S_JOB_GID, &user.job_gid) ||
	    spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &user.gids, &user.gid_count))
		return false;
	return ask_in_child(no_entry_means, &user, now_ms() + LOOKUP_MS);
}
