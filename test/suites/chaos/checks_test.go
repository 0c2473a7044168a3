package main

import (
	"context"
	"maps"
	"strings"
	"testing"
)

func TestAVersionIsWholeOnlyIfEachSourceAgreesWithItself(t *testing.T) {
	const whole = "<1><1> <2><2> <3><3> <4><4> <5><5> <16><16>"
	if !isWhole(whole) {
		t.Errorf("%q is refused", whole)
	}
	for _, edit := range [][2]string{{"<1><1>", "<1><2>"}, {"<3><3>", ""}, {"<4><4>", "<4<4"}, {" <16><16>", ""}} {
		if seen := strings.Replace(whole, edit[0], edit[1], 1); isWhole(seen) {
			t.Errorf("%q passes", seen)
		}
	}
}

func TestASecondJumpAndALostForeignRuleAreProblems(t *testing.T) {
	const jump = "\t\tct state new counter packets 0 bytes 0 jump KUBE-SERVICES # handle 5\n"
	const listing = "table ip filter { # handle 1\n\tchain FORWARD { # handle 2\n\t\ttype filter hook forward priority filter; policy accept;\n" + jump +
		"\t\tip saddr 192.0.2.11 jump KUBE-OTHER-FORWARD # handle 6\n\t}\n\tchain KUBE-SERVICES { # handle 3\n\t\tjump KEELSON-ADDR # handle 7\n\t}\n}\n"
	if got := jumps(parseRules(listing)); !maps.Equal(got, map[string]int{"filter FORWARD to KUBE-SERVICES": 1}) {
		t.Errorf("the jumps are %v", got)
	}
	for _, c := range []struct {
		listing, script string
		passes          bool
	}{
		{listing, "-s 192.0.2.11 -j", true},
		{listing, "-s 192.0.2.1 -j", false},
		{strings.Replace(listing, jump, jump+jump, 1), "", false},
	} {
		if err := checkRules(parseRules(c.listing), c.script); (err == nil) != c.passes {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestALostOrOutdatedForeignFieldIsAProblem(t *testing.T) {
	var b results
	replies := []foreignFields{{condition: "1"}, {annotation: "2", condition: "1"}, {annotation: "3"}, {annotation: "3"}}
	w := writer{patch: func(context.Context, []byte, ...string) (has foreignFields, _ error) {
		has, replies = replies[0], replies[1:]
		return has, nil
	}}
	for i, want := range []int{0, 0, 1, 2} {
		if err := w.write(t.Context(), &b); err != nil || b.total(problems) != want {
			t.Fatalf("after edit %d: %d problems, want %d (error: %v)", i+1, b.total(problems), want, err)
		}
	}
}
