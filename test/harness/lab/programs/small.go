package programs

import (
	"context"
	"os"
	"path/filepath"
)

// pauseSource is the sandbox's program. It is C, so that a hundred of them cost next to no memory.
const pauseSource = `#include <signal.h>
#include <unistd.h>
static void leave(int number) { _exit(0); }
int main(void) {
	signal(SIGINT, leave);
	signal(SIGTERM, leave);
	signal(SIGCHLD, SIG_IGN);
	for (;;) pause();
}
`

// shellSource stands in for the shell of the public busybox image, which hands on variables with
// names like "a-b". Debian's ash drops those, so bash takes its place when there is one.
const shellSource = `#include <ctype.h>
#include <unistd.h>
int main(int count, char **arguments, char **variables) {
	for (; *variables; variables++) {
		char *c = *variables;
		while (isalnum(*c) || *c == '_') c++;
		if (*c != '=' || isdigit(**variables)) execv("/usr/bin/bash", arguments);
	}
	execv("/bin/busybox", arguments);
	return 127;
}
`

// buildSmall compiles the lab's own programs for its images.
func (c Cache) buildSmall(ctx context.Context) error {
	for name, source := range map[string]string{"pause": pauseSource, "image-shell": shellSource} {
		err := c.produce(ctx, filepath.Join(c.Dir, "bin", name), func(output string) error {
			if err := os.WriteFile(output+".c", []byte(source), 0o644); err != nil {
				return err
			}
			defer func() { _ = os.Remove(output + ".c") }()
			_, err := run(ctx, "", nil, "gcc", "-Os", "-s", "-static", "-o", output, output+".c")
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
