package spec

import (
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
)

// maxText bounds an environment, and a command line, after expansion. A few
// variables that each double the last would otherwise exhaust the daemon's
// memory. It is the size of the largest CRI message.
const maxText = 16 << 20

// expand replaces each $(NAME) that lookup knows, and each $$ with $. What it
// inserts is not expanded again. It gives up on a result longer than limit.
func expand(text string, lookup func(string) (string, bool), limit int) (string, bool) {
	var out strings.Builder
	for text != "" && out.Len() <= limit {
		plain, rest, found := strings.Cut(text, "$")
		out.WriteString(plain)
		if !found {
			break
		}
		if !strings.HasPrefix(rest, "(") {
			out.WriteByte('$')
			text = strings.TrimPrefix(rest, "$")
			continue
		}
		name, after, closed := strings.Cut(rest[1:], ")")
		if !closed {
			out.WriteString("$" + strings.ReplaceAll(rest, "$$", "$"))
			break
		}
		value, known := lookup(name)
		if !known {
			value = "$(" + name + ")"
		}
		out.WriteString(value)
		text = after
	}
	return out.String(), out.Len() <= limit
}

func commandLine(c *v1.Container, env map[string]string) (command, args []string, err error) {
	lookup := func(name string) (string, bool) {
		value, ok := env[name]
		return value, ok
	}
	words := make([]string, 0, len(c.Command)+len(c.Args))
	words = append(append(words, c.Command...), c.Args...)
	room := maxText
	for i, word := range words {
		expanded, fits := expand(word, lookup, room)
		if !fits {
			return nil, nil, fmt.Errorf("command and args expand to more than %d MiB", maxText>>20)
		}
		words[i], room = expanded, room-len(expanded)
	}
	n := len(c.Command)
	return words[:n:n], words[n:], nil
}
