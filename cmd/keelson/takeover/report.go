package takeover

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
)

// A level says what a finding means for the switch.
type level string

const (
	pass level = "ok"
	warn level = "warn"
	fail level = "fail"
)

type finding struct {
	Level   level  `json:"level"`
	Check   string `json:"check"`
	Message string `json:"message"`
	Remedy  string `json:"remedy,omitempty"`
}

type report struct {
	Safe     bool      `json:"safe"`
	Findings []finding `json:"findings"`
	// byHand is true if the kubelet is not run by the unit, so that "keelson install" cannot replace it.
	byHand bool
}

func (r *report) pass(check, format string, args ...any) {
	r.Findings = append(r.Findings, finding{pass, check, fmt.Sprintf(format, args...), ""})
}

// add records one finding for each line of message, since joined errors have a line each.
func (r *report) add(l level, check, message, remedy string) {
	for line := range strings.Lines(message) {
		r.Findings = append(r.Findings, finding{l, check, strings.TrimSpace(line), remedy})
	}
	r.Safe = r.Safe && l != fail
}

// require records an error as a failure, and reports whether there was none.
func (r *report) require(check string, err error, remedy string) bool {
	if err != nil {
		r.add(fail, check, err.Error(), remedy)
	}
	return err == nil
}

func (r *report) write(out io.Writer, format string) error {
	if format == "json" {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(r)
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, f := range r.Findings {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\n", f.Level, f.Check, printable(f.Message)) // buffered until Flush
		if f.Remedy != "" {
			_, _ = fmt.Fprintf(table, "\t\tremedy: %s\n", printable(f.Remedy))
		}
	}
	err := table.Flush()
	if err == nil && r.Safe && r.byHand {
		_, err = fmt.Fprintln(out, "\nIt is safe to start Keelson by hand with these flags. \"keelson install\" needs "+unitName+", and takes its flags.")
	} else if err == nil && r.Safe {
		_, err = fmt.Fprintln(out, "\nIt is safe to switch this node to Keelson.")
	}
	return err
}

// printable quotes a text that has control characters, so that they do not reach the terminal.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}
