package kernelfile

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// FuzzNumbers compares Number with strconv, and checks that Field reads only its own line.
func FuzzNumbers(f *testing.F) {
	for _, seed := range []string{"", "max\n", " \t12 kB\n", "9223372036854771712\n", "18446744073709551616", "-1"} {
		f.Add(seed)
	}
	leading := regexp.MustCompile(`^[ \t]*([0-9]*)`)
	f.Fuzz(func(t *testing.T, text string) {
		// ParseUint gives zero for no digits, and the largest number for too many.
		want, _ := strconv.ParseUint(leading.FindStringSubmatch(text)[1], 10, 64)
		// The last few numbers all stand for "no limit".
		got := Number([]byte(text))
		if min(got, math.MaxUint64-9) != min(want, math.MaxUint64-9) {
			t.Fatalf("got %d, want %d", got, want)
		}
		line, _, _ := strings.Cut(text, "\n")
		if field := Field([]byte("anon_thp 1\nfile_anon 2\nanon "+line+"\n3\nanon 4\n"), "anon"); field != got {
			t.Fatalf("as a field it is %d, want %d", field, got)
		}
	})
}
