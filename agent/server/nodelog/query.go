package nodelog

import (
	"errors"
	"fmt"
	"math"
	"net/url"
	"regexp/syntax"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	maxServices      = 4
	maxServiceLength = 256
	maxPatternLength = 1024
	maxTailLines     = 100_000
	// nameCharacters has nothing that journalctl takes for a glob, or that separates the parts of a path.
	nameCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:@"
)

// A query asks for the logs of some services, or for one file.
type query struct {
	services, files []string
	since, until    *time.Time
	tailLines, boot *int
	pattern         string
}

// parseQuery fails for a parameter that cannot be read.
func parseQuery(params url.Values) (q query, _ error) {
	for _, name := range params["query"] {
		if strings.ContainsAny(name, `/\`) {
			q.files = append(q.files, name)
		} else if strings.TrimSpace(name) != "" {
			q.services = append(q.services, name)
		}
	}
	if params.Has("query") && !q.hasSubject() {
		return q, errors.New("query: may not be empty")
	}
	q.pattern = params.Get("pattern")
	parseTime := func(text string) (time.Time, error) { return time.Parse(time.RFC3339, text) }
	return q, errors.Join(
		optional(params, "sinceTime", "an RFC 3339 time", parseTime, &q.since),
		optional(params, "untilTime", "an RFC 3339 time", parseTime, &q.until),
		optional(params, "tailLines", "a whole number", strconv.Atoi, &q.tailLines),
		optional(params, "boot", "a whole number", strconv.Atoi, &q.boot))
}

func optional[T any](params url.Values, name, kind string, parse func(string) (T, error), into **T) error {
	text := params.Get(name)
	if text == "" {
		return nil
	}
	value, err := parse(text)
	if err != nil {
		return fmt.Errorf("%s: %.64q is not %s", name, text, kind)
	}
	*into = &value
	return nil
}

func (q query) hasSubject() bool { return len(q.services)+len(q.files) > 0 }

// validate fails for parameters that are out of range or do not go together.
func (q query) validate() error {
	badName := slices.IndexFunc(q.services, func(name string) bool {
		return len(name) > maxServiceLength || strings.Trim(name, nameCharacters) != ""
	})
	switch {
	case !q.hasSubject():
		return errors.New("query: is required with the other parameters")
	case len(q.files) > 0 && (len(q.files)+len(q.services) > 1 || len(q.filters()) > 0):
		return errors.New("query: a file must be asked for alone, with no other parameter")
	case len(q.services) > maxServices:
		return fmt.Errorf("query: at most %d services may be given", maxServices)
	case badName >= 0:
		return fmt.Errorf("query: %.64q is no service's name: want at most %d letters, digits and -_.:@", q.services[badName], maxServiceLength)
	case q.since != nil && q.until != nil && q.since.After(*q.until):
		return errors.New("untilTime: must be after sinceTime")
	case q.boot != nil && (*q.boot > 0 || *q.boot < math.MinInt32):
		return errors.New("boot: must be 0 for this boot, or negative for an earlier one")
	case q.tailLines != nil && (*q.tailLines < 0 || *q.tailLines > maxTailLines):
		return fmt.Errorf("tailLines: must be from 0 to %d", maxTailLines)
	case len(q.pattern) > maxPatternLength || strings.ContainsRune(q.pattern, 0):
		return fmt.Errorf("pattern: must have at most %d bytes, and no NUL", maxPatternLength)
	}
	if _, err := syntax.Parse(q.pattern, syntax.Perl); err != nil {
		return fmt.Errorf("pattern: %w", err)
	}
	return nil
}

// filters returns journalctl's options for the query. Each value is joined to its option, so it cannot be read as another.
func (q query) filters() (options []string) {
	// Seconds since 1970 mean the same in every time zone.
	if q.since != nil {
		options = append(options, fmt.Sprintf("--since=@%d", max(0, q.since.Unix())))
	}
	if q.until != nil {
		options = append(options, fmt.Sprintf("--until=@%d", max(0, q.until.Unix())))
	}
	if q.tailLines != nil {
		options = append(options, fmt.Sprintf("--lines=%d", *q.tailLines))
	}
	if q.boot != nil {
		options = append(options, fmt.Sprintf("--boot=%d", *q.boot))
	}
	if q.pattern != "" {
		options = append(options, "--grep="+q.pattern)
	}
	return options
}
