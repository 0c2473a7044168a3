package expand

import (
	"regexp"
	"strings"
	"testing"
)

// FuzzExpansion compares Text with a plain statement of the notation.
func FuzzExpansion(f *testing.F) {
	f.Add("a$(X)$$(X)$(Y)$", "$(X)$$", uint16(100))
	f.Add("$(X$$)$($$", "", uint16(3))
	notation := regexp.MustCompile(`\$\$|\$\([^)]*\)`)
	f.Fuzz(func(t *testing.T, text, value string, limit uint16) {
		lookup := func(name string) (string, bool) { return value, name == "X" }
		want := notation.ReplaceAllStringFunc(text, func(match string) string {
			switch match {
			case "$$":
				return "$"
			case "$(X)":
				return value
			}
			return match
		})
		got, fits := Text(text, lookup, int(limit))
		if fits != (len(want) <= int(limit)) || fits && got != want {
			t.Fatalf("got %q (fits: %t), want %q", got, fits, want)
		}
		if len(got) > int(limit)+len(text)+len(value) {
			t.Fatalf("it went on to %d bytes", len(got))
		}
		if got, _ := Text(strings.ReplaceAll(text, "$", "$$"), lookup, len(text)); got != text {
			t.Fatalf("the escaped text expands to %q", got)
		}
	})
}
