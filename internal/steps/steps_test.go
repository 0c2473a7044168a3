package steps

import (
	"errors"
	"testing"
)

func TestPartsKeepTheLatestTryOfEachSubject(t *testing.T) {
	ctx, mount := Record(t.Context(), "mount", "")
	_, end := Start(ctx, "volume", "data")
	end(errors.New("no driver"))
	_, end = Start(ctx, "volume", "config")
	end(nil)
	again, _ := Start(ctx, "volume", "data")
	Report(again, "waiting for %s", "the disk")

	parts := mount.Step().Parts
	if len(parts) != 2 || parts[0].Subject != "config" || parts[0].End.IsZero() {
		t.Fatalf("parts = %+v, want config, ended, and then data", parts)
	}
	if data := parts[1]; data.Error != "" || !data.End.IsZero() || data.Progress != "waiting for the disk" {
		t.Errorf("data = %+v, want its second try, under way", data)
	}
	if got := mount.Step().Doing(); got != "volume data: waiting for the disk" {
		t.Errorf("the step is doing %q", got)
	}
}

func TestNothingIsRecordedWithoutAStep(t *testing.T) {
	ctx, end := Start(t.Context(), "volume", "data")
	Report(ctx, "waiting")
	end(nil)
	if ctx != t.Context() {
		t.Error("Start made a step that has no parent")
	}
}
