package why

import (
	"bytes"
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"keelson/internal/diagnosis"
)

// noteWidth limits a note in a table. The blocking step's full text is printed above the table.
const noteWidth = 100

// A page collects the text output. Colour is added to whole lines, after they are aligned.
type page struct {
	bytes.Buffer
	colour bool
	now    time.Time
}

const (
	red   = "\x1b[1;31m"
	green = "\x1b[32m"
	plain = "\x1b[0m"
)

func (p *page) line(colour, text string) {
	if text = strings.TrimRight(text, " \n"); p.colour && colour != "" {
		text = colour + text + plain
	}
	p.WriteString(text + "\n")
}

// table aligns rows of tab-separated cells. Rows that begin with ">" are red.
func (p *page) table(rows []string) {
	var aligned strings.Builder
	table := tabwriter.NewWriter(&aligned, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, strings.Join(rows, "\n")) // a Builder never fails
	_ = table.Flush()
	for row := range strings.Lines(aligned.String()) {
		colour := ""
		if strings.HasPrefix(row, ">") {
			colour = red
		}
		p.line(colour, row)
	}
}

func (p *page) report(r diagnosis.Report) {
	title := fmt.Sprintf("%s %s is %s", r.Kind, r.Name, r.Status)
	if r.Namespace != "" {
		title = fmt.Sprintf("%s %s/%s on %s is %s", r.Kind, r.Namespace, r.Name, r.Node, r.Status)
	}
	blocking := ""
	if problem := r.Problem; problem == nil && len(r.Untried) > 0 {
		p.line("", title+", as far as was tried.")
		p.line("", "  Untried: "+strings.Join(r.Untried, "\n           "))
	} else if problem == nil {
		p.line(green, title+"; nothing is in its way.")
	} else {
		blocking = problem.Step
		p.line(red, title+": "+problem.Summary+".")
		p.problem(problem)
	}
	if len(r.Steps) > 0 {
		p.line("", "")
		p.table(appendSteps([]string{"  STEP\tSTATE\tTIME\tNOTE"}, r.Steps, "", blocking))
	}
	if len(r.Signals) > 0 {
		rows := []string{"  SIGNAL\tAVAILABLE\tTHRESHOLD\tHEADROOM\tEVICTED NEXT"}
		for _, s := range r.Signals {
			threshold := amount(s, s.Threshold)
			if s.Soft {
				threshold += " (soft)"
			}
			rows = append(rows, fmt.Sprintf("%s%s\t%s of %s\t%s\t%s\t%s", marker(s.Headroom < 0),
				s.Name, amount(s, s.Available), amount(s, s.Capacity), threshold, amount(s, s.Headroom), cmp.Or(s.Next, "-")))
		}
		p.line("", "")
		p.table(rows)
	}
}

func (p *page) problem(problem *diagnosis.Problem) {
	field := func(label, text string) {
		if text != "" {
			p.line("", fmt.Sprintf("  %-8s%s", label, text))
		}
	}
	field("Cause:", problem.Cause)
	field("Remedy:", problem.Remedy)
	if wait := problem.RetryAt.Sub(p.now); wait >= time.Second {
		field("Retry:", "in "+diagnosis.FormatDuration(wait))
	} else if !problem.RetryAt.IsZero() {
		field("Retry:", "now")
	}
	label := "Log:"
	for _, line := range problem.Log {
		field(label, "| "+line)
		label = ""
	}
}

func appendSteps(rows []string, steps []diagnosis.Step, indent, blocking string) []string {
	for _, s := range steps {
		took := ""
		if !s.Started.IsZero() {
			took = diagnosis.FormatDuration(time.Duration(s.Seconds * float64(time.Second)))
		}
		rows = append(rows, fmt.Sprintf("%s%s%s\t%s\t%s\t%s", marker(s.Name == blocking), indent, s.Name, s.State, took, shorten(s.Note)))
		rows = appendSteps(rows, s.Parts, indent+"  ", blocking)
	}
	return rows
}

func (p *page) pods(reports []diagnosis.Report) {
	rows := []string{"  NAMESPACE\tNAME\tNODE\tSTATUS\tBLOCKED AT\tWHY"}
	for _, r := range reports {
		step, reason := "-", ""
		if r.Problem != nil {
			step, reason = r.Problem.Step, cmp.Or(r.Problem.Cause, r.Problem.Summary)
		}
		rows = append(rows, fmt.Sprintf("%s%s\t%s\t%s\t%s\t%s\t%s", marker(r.Problem != nil), r.Namespace, r.Name, r.Node, r.Status, step, shorten(reason)))
	}
	p.table(rows)
}

func marker(blocks bool) string {
	if blocks {
		return "> "
	}
	return "  "
}

// shorten drops the middle of a long text: an error's root cause is at its end.
func shorten(text string) string {
	if runes := []rune(text); len(runes) > noteWidth {
		return string(runes[:noteWidth/3]) + "..." + string(runes[len(runes)-noteWidth*2/3:])
	}
	return text
}

func amount(s diagnosis.Signal, n int64) string {
	if s.Unit != "bytes" {
		return fmt.Sprint(n)
	}
	if mib := float64(n) / (1 << 20); mib > -1024 && mib < 1024 {
		return fmt.Sprintf("%.0fMi", mib)
	}
	return fmt.Sprintf("%.1fGi", float64(n)/(1<<30))
}

// printable puts a text on one line, and escapes the characters that could control a terminal.
func printable(text string) string {
	var line strings.Builder
	for _, r := range strings.TrimRight(text, "\r\n") {
		switch {
		case r == '\n' || r == '\t':
			line.WriteByte(' ')
		case unicode.IsGraphic(r):
			line.WriteRune(r)
		default:
			line.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return line.String()
}
