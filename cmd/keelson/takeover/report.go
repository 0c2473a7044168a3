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

func (r *report) write(out io.Writer, format string) error {
	if format == "json" {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(r)
	}
	var text strings.Builder
	for _, f := range r.Findings {
		fmt.Fprintf(&text, "%s\t%s\t%s\n", f.Level, f.Check, printable(f.Message))
		if f.Remedy != "" {
			fmt.Fprintf(&text, "\t\tremedy: %s\n", printable(f.Remedy))
		}
	}
	if r.Safe && r.byHand {
		text.WriteString("\nIt is safe to start Keelson by hand with these flags. \"keelson install\" needs " + unitName + ", and takes its flags.\n")
	} else if r.Safe {
		text.WriteString("\nIt is safe to switch this node to Keelson.\n")
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(table, text.String()); err != nil {
		return err
	}
	return table.Flush()
}

// printable quotes a text that has control characters, so that they do not reach the terminal.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}
