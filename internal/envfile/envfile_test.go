package envfile

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestSyntax(t *testing.T) {
	long := strings.Repeat("x", maxLine-len("K=''\n"))
	for _, c := range []struct{ text, value, fault string }{
		{text: ""},
		{text: "K='v'", value: "v"},
		{text: "# K='no'\n\n \t\n\t K='v' \t# it's so\n", value: "v"},
		{text: "K='v'#", value: "v"},
		{text: `K=' $A \n "=" # '`, value: ` $A \n "=" # `},
		{text: "A='x\nK=y\n'\nK='1\n\n # 2'\n", value: "1\n\n # 2"},
		{text: "K='1\r\n2'\r\nA='x'\r", value: "1\n2"},
		{text: "K='first'\nK='second'", value: "first"},
		{text: "K= 'v'\nK='second'"},
		{text: "A= it's\nK='v'", value: "v"},
		{text: "export K='v'"},
		{text: "K='" + long + "'\n", value: long},
		{text: "K='" + long + "\n" + long + "'", value: long + "\n" + long},
		{text: "K='" + long + "x'\n", fault: "line 1: a line is longer than the limit of 64 KiB"},
		{text: "K='v'\nsecret", value: "v", fault: "line 2: want KEY='value'"},
		{text: "A='\n'\nsecret\nK='v'", fault: "line 3: want KEY='value'"},
		{text: "K ='secret'", fault: "no space before the ="},
		{text: "='secret'", fault: "want KEY='value'"},
		{text: "K=secret", fault: "single quotes"},
		{text: `K="secret"`, fault: "single quotes"},
		{text: "K=", fault: "single quotes"},
		{text: "\nK='secret\n\n", fault: "line 2: the quote is never closed"},
		{text: "K='a''secret'", fault: "only a comment may follow"},
	} {
		values, err := Parse(c.text, map[string]bool{"K": true})
		if message := fmt.Sprint(err); values["K"] != c.value || len(values) > 1 || (err == nil) != (c.fault == "") ||
			!strings.Contains(message, c.fault) || strings.Contains(message, "secret") {
			t.Errorf("%.50q: got %.50q and %v, want %.50q and %q", c.text, values, err, c.value, c.fault)
		}
	}
}

func TestWhatIsWrittenIsReadBack(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		some := func(pieces ...string) (text string) {
			for range random.IntN(6) {
				text += pieces[random.IntN(len(pieces))]
			}
			return text
		}
		text, want, wanted := "", map[string]string{}, map[string]bool{}
		for range random.IntN(8) {
			key, value := "K"+some("a", ".", "#"), some("x", "é", " ", "\n", "=", "#", `"`, `\`, "$K", "K=")
			text += some("\n", " ", "\t", "# K='no\n") + key + "='" + value + "'" + some(" ", "\t", "#'") + "\n"
			if !wanted[key] {
				want[key], wanted[key] = value, true
			}
		}
		if got, err := Parse(text, wanted); err != nil || !maps.Equal(got, want) {
			t.Fatalf("seed %d: %q gave %q and %v, want %q", seed, text, got, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range []string{"K='v' # c\n", "A='\nK='\nK='\r\n'", "K= x", "K='", "\xff=\x00"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		values, _ := Parse(text, map[string]bool{"K": true})
		if value := values["K"]; value != "" && !strings.Contains(strings.ReplaceAll(text, "\r\n", "\n"), "K='"+value+"'") {
			t.Errorf("%q does not assign %q", text, value)
		}
	})
}
