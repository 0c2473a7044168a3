package spec

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/expand"
)

// maxText bounds an environment, and a command line, after expansion. Linux
// starts no program with more, so building it would only cost memory.
const maxText = 6 << 20

func expandCommand(c *v1.Container, env map[string]string) (command, args []string, err error) {
	words, fits := expand.Words(slices.Concat(c.Command, c.Args), env, maxText)
	if !fits {
		return nil, nil, fmt.Errorf("command and args expand to more than %d MiB", maxText>>20)
	}
	n := len(c.Command)
	return words[:n:n], words[n:], nil
}
