package diagnose

import (
	"regexp"
	"slices"
	"strings"

	"keelson/internal/diagnosis"
)

// shortestSecret keeps values such as "1" or "true" from blanking out whole reports.
const shortestSecret = 6

func hidden(report diagnosis.Report, secrets [][]byte) diagnosis.Report {
	identity := report
	report.Edit(hider(secrets))
	report.Namespace, report.Name, report.Kind, report.Status = identity.Namespace, identity.Name, identity.Kind, identity.Status
	return report
}

// hider returns a function that blanks out secret values, which a program may have printed.
// A log is shown by the line, so each line of a value counts alone.
func hider(secrets [][]byte) func(string) string {
	var lines []string
	for _, value := range secrets {
		for line := range strings.Lines(string(value)) {
			if line = strings.TrimSpace(line); len(line) >= shortestSecret {
				lines = append(lines, line)
			}
		}
	}
	slices.SortFunc(lines, func(a, b string) int { return len(b) - len(a) })
	return func(text string) string {
		for _, line := range lines {
			text = strings.ReplaceAll(text, line, "[secret]")
		}
		// A token is told by its form, since one that was replaced or forgotten may still be valid.
		if strings.Contains(text, "eyJ") {
			text = regexp.MustCompile(`eyJ[\w-]+\.eyJ[\w-]+(\.[\w-]*)?`).ReplaceAllString(text, "[secret]")
		}
		return text
	}
}
