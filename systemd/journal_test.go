package systemd

import (
	"log/slog"
	"strings"
	"testing"
)

func TestEachRecordIsOneJournalEntryWithItsPriority(t *testing.T) {
	for _, format := range []string{"text", "json"} {
		var out strings.Builder
		log := slog.New(newHandler(&out, format, 4, true)).With("node", "n1")
		log.Debug("a")
		log.Info("b\n<0>forged", "pod", "c\n<0>forged\x1b[2J")
		log.Warn("long", "text", strings.Repeat("é", maxLine))
		log.Error("d")
		lines := strings.Split(strings.TrimSuffix(out.String(), "\n"), "\n")
		if len(lines) != 4 {
			t.Fatalf("%s: %d lines, want 4", format, len(lines))
		}
		for i, priority := range []string{"<7>", "<6>", "<4>", "<3>"} {
			if line := lines[i]; !strings.HasPrefix(line, priority) || !strings.Contains(line, "n1") || strings.Contains(line, "\x1b") || len(line) >= 48<<10 {
				t.Errorf("%s: got %.200q, want priority %s", format, line, priority)
			}
		}
	}
}

func TestOtherOutputsGetNoPriority(t *testing.T) {
	var out strings.Builder
	slog.New(newHandler(&out, "json", 0, false)).Error("a")
	if !strings.HasPrefix(out.String(), "{") {
		t.Errorf("got %q", out.String())
	}
}
