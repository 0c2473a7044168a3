package expand

import (
	"strings"
	"testing"
)

func TestReferencesAndEscapes(t *testing.T) {
	vars := map[string]string{"A": "1", "REF": "$(A)", "EMPTY": ""}
	for text, want := range map[string]string{
		"$(A)-$(A)": "1-1", "$(EMPTY)x": "x", "$(NONE)": "$(NONE)", "$(REF)": "$(A)",
		"$$(A)": "$(A)", "$$$(A)": "$1", "$$$$": "$$", "$A $": "$A $", "$é": "$é", "$A)": "$A)",
		"$()": "$()", "$(A": "$(A", "$(A $$ $(": "$(A $ $(", "$(X$(A))": "$(X$(A))",
	} {
		if got, fits := Words([]string{text}, vars, 100); !fits || got[0] != want {
			t.Errorf("%q became %q, want %q", text, got, want)
		}
	}
}

func TestTheLimitSpansAllWords(t *testing.T) {
	for limit, want := range map[int]bool{5: false, 6: true} {
		if _, fits := Words([]string{"$(A)", "$(A)"}, map[string]string{"A": "abc"}, limit); fits != want {
			t.Errorf("within %d bytes: %t, want %t", limit, fits, want)
		}
	}
}

func TestExpansionStopsAtTheLimit(t *testing.T) {
	lookups := 0
	_, fits := Text(strings.Repeat("$(A)", 1000), func(string) (string, bool) { lookups++; return "abc", true }, 5)
	if fits || lookups != 2 {
		t.Errorf("fits: %t, after %d lookups; want false after 2", fits, lookups)
	}
}
