// Package expand owns the expansion of $(NAME) references in environment variables, commands, exec
// probes and subPathExpr.
package expand

import "strings"

// Text replaces each $(NAME) that lookup knows, and each $$ with $. What it inserts
// is not expanded again. It gives up as soon as the result is longer than limit,
// since a small spec can repeat a long value until the node's memory is gone.
func Text(text string, lookup func(name string) (string, bool), limit int) (expanded string, fits bool) {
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

// Words expands a command line, all of which must fit within limit.
func Words(words []string, vars map[string]string, limit int) (expanded []string, fits bool) {
	lookup := func(name string) (string, bool) {
		value, ok := vars[name]
		return value, ok
	}
	expanded = make([]string, len(words))
	for i, word := range words {
		if expanded[i], fits = Text(word, lookup, limit); !fits {
			return nil, false
		}
		limit -= len(expanded[i])
	}
	return expanded, true
}
