// What the guest's kernel runs when it wants a module, as `modprobe -q -- NAME`. It reads depmod's text files.
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MODULE_IS_COMPRESSED 4
#define SEPARATORS ": \n"

// Names do not tell a dash from an underscore. Between a pattern's brackets a dash makes a range.
static char *normalized(char *name) {
  bool in_brackets = false;
  for (char *at = name; *at; at++) {
    if (*at == '[' || *at == ']') in_brackets = *at == '[';
    else if (*at == '-' && !in_brackets) *at = '_';
  }
  return name;
}

static bool insert(const char *path) {
  int flags = strcmp(strrchr(path, '.') ?: "", ".ko") ? MODULE_IS_COMPRESSED : 0;
  int fd = open(path, O_RDONLY);
  bool inserted = fd >= 0 && (!syscall(SYS_finit_module, fd, "", flags) || errno == EEXIST);
  close(fd);
  return inserted;
}

static char *name_of(const char *path) {
  const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path;
  return normalized(strndup(file, strcspn(file, ".")));
}

// The kernel would unpack and verify a module before it notices that it has it.
static bool is_live(const char *path) {
  char file[256], state[8] = "", *name = name_of(path);
  snprintf(file, sizeof file, "/sys/module/%s/initstate", name);
  free(name);
  int fd = open(file, O_RDONLY);
  bool live = fd >= 0 && read(fd, state, 4) == 4 && !strcmp(state, "live");
  close(fd);
  return live;
}

// A line of modules.dep lists a module and then all that it needs, to be loaded from the end.
static bool insert_from_last(char *paths) {
  const char *path = strsep(&paths, SEPARATORS);
  if (paths && !insert_from_last(paths)) return false;
  return !*path || is_live(path) || insert(path);
}

// Gives 1 if it is loaded, 0 if it cannot be, and -1 if no module has the name.
static int load_by_name(const char *wanted) {
  FILE *index = fopen("modules.dep", "r");
  int outcome = -1;
  char *line = NULL;
  for (size_t capacity = 0; index && outcome < 0 && getline(&line, &capacity, index) > 0;) {
    char *path = strndup(line, strcspn(line, SEPARATORS)), *name = name_of(path);
    if (!strcmp(name, wanted)) outcome = insert_from_last(line);
    free(path);
    free(name);
  }
  free(line);
  if (index) fclose(index);
  return outcome;
}

// Several modules may answer to one alias, and some of them only on other processors.
static bool load_by_alias(const char *wanted) {
  FILE *index = fopen("modules.alias", "r");
  bool loaded = false;
  char *line = NULL;
  for (size_t capacity = 0; index && getline(&line, &capacity, index) > 0;) {
    char *keyword = strtok(line, " "), *pattern = strtok(NULL, " "), *name = strtok(NULL, "\n");
    if (!name || strcmp(keyword, "alias") || fnmatch(normalized(pattern), wanted, 0)) continue;
    loaded |= load_by_name(normalized(name)) > 0;
  }
  return loaded;
}

int main(int count, char **arguments) {
  // It lies beside the modules, and the kernel starts it by its whole path.
  if (count < 2 || chdir(dirname(arguments[0])) || chdir("modules")) return 2;
  const char *wanted = normalized(arguments[count - 1]);
  int outcome = load_by_name(wanted);
  return !(outcome < 0 ? load_by_alias(wanted) : outcome);
}
