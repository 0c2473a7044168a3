package main

import (
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

func TestRunTakesWhatTheSuitePasses(t *testing.T) {
	got, err := parseRun(strings.Fields("-p Delegate=true -p StandardError=append:/log --unit=kubelet-1.service --slice=runtime.slice --remain-after-exit kubelet --hard=5%%"))
	if want := (service{Name: "kubelet-1.service", Log: "/log", Command: []string{"kubelet", "--hard=5%"}}); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("parseRun = %+v, %v; want %+v", got, err, want)
	}
	if _, err := parseRun([]string{"--scope", "true"}); err == nil {
		t.Error("--scope was accepted")
	}
}

func TestOnlyAUnitThatAsksComesBackAfterAKill(t *testing.T) {
	s := &units{all: map[string]*unit{}}
	control := func(verb, name string) {
		t.Helper()
		if err := s.control(verb, name); err != nil {
			t.Fatal(err)
		}
	}
	for name, restart := range map[string]bool{"once": false, "always": true} {
		if err := s.run(service{name, filepath.Join(t.TempDir(), "log"), restart, []string{"sleep", "60"}}); err != nil {
			t.Fatal(err)
		}
		defer control("stop", name)
	}
	before := s.pids()
	control("kill", "once")
	control("kill", "always")
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if now := s.pids(); now["once"] == 0 && now["always"] != 0 && now["always"] != before["always"] {
			break
		} else if time.Now().After(deadline) {
			t.Fatalf("processes went from %v to %v", before, now)
		}
	}
	if control("restart", "once"); s.pids()["once"] == 0 {
		t.Error("a restart did not start the unit that had exited")
	}
}
