package shell

import (
	"fmt"
	"testing"
)

func TestAScriptIsSplitIntoItsCommands(t *testing.T) {
	for script, want := range map[string]string{
		"":                                       `[]`,
		"exec a --b=2 1>>/log 2>&1":              `[["exec" "a" "--b=2"]]`,
		"echo -9 > /proc/$$/x && a 3 </in | tee": `[["echo" "-9"] ["a" "3"] ["tee"]]`,
		"a \\\n  b # it's c\nd;e":                `[["a" "b"] ["d"] ["e"]]`,
		`a "b; 'c'" '' d\ e '\' f#g`:             `[["a" "b; 'c'" "" "d e" "\\" "f#g"]]`,
		`a $TWO "${TWO}" $UNSET $(b)`:            `[["a" "x" "y" "x y" "$UNSET" "$(b)"]]`,
	} {
		if got := fmt.Sprintf("%q", Commands(script, map[string]string{"TWO": "x y"})); got != want {
			t.Errorf("%s: got %s, want %s", script, got, want)
		}
	}
}
