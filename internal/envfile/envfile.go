// Package envfile owns the syntax of the files that fileKeyRef reads: lines of KEY='value', as a shell would take them.
package envfile

import (
	"errors"
	"fmt"
	"strings"
)

const (
	// maxLine is stock's limit on a line, which includes its line break.
	maxLine = 64 << 10
	blanks  = " \t"
)

// Parse returns the first value of each wanted key. After a fault it returns the values before it as well as the
// error, since stock reads no further than the key that it looks for. The error quotes nothing from the text.
func Parse(text string, wanted map[string]bool) (map[string]string, error) {
	values := map[string]string{}
	text = strings.ReplaceAll(strings.TrimSuffix(text, "\r"), "\r\n", "\n")
	for line := 1; text != ""; {
		key, value, rest, err := next(text)
		entry := text[:len(text)-len(rest)]
		for part := range strings.SplitSeq(entry, "\n") {
			if len(part) >= maxLine {
				err = fmt.Errorf("a line is longer than the limit of %d KiB", maxLine>>10)
			}
		}
		if err != nil {
			return values, fmt.Errorf("line %d: %w", line, err)
		}
		if _, seen := values[key]; key != "" && wanted[key] && !seen {
			values[key] = value
		}
		text, line = rest, line+strings.Count(entry, "\n")
	}
	return values, nil
}

// next takes one entry from the start of a text: an assignment, or else a comment or an empty line, which have no key.
func next(text string) (key, value, rest string, _ error) {
	text = strings.TrimLeft(text, blanks)
	line, rest, _ := strings.Cut(text, "\n")
	if isComment(line) {
		return "", "", rest, nil
	}
	key, after, found := strings.Cut(line, "=")
	switch {
	case !found || key == "" || key != strings.TrimRight(key, blanks):
		return "", "", rest, errors.New("want KEY='value', with no space before the =")
	case after != strings.TrimLeft(after, blanks):
		return key, "", rest, nil // to a shell, a space ends the value
	case !strings.HasPrefix(after, "'"):
		return "", "", rest, errors.New("the value must be in single quotes")
	}
	value, tail, closed := strings.Cut(text[len(key)+len("='"):], "'")
	if !closed {
		return "", "", rest, errors.New("the quote is never closed")
	}
	if tail, rest, _ = strings.Cut(tail, "\n"); !isComment(strings.TrimLeft(tail, blanks)) {
		return "", "", rest, errors.New("only a comment may follow the closing quote")
	}
	return key, value, rest, nil
}

// isComment is also true of an empty text.
func isComment(text string) bool { return text == "" || text[0] == '#' }
