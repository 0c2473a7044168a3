package main

import (
	"context"
	"errors"
	"net"
	"testing"
)

func TestOnlyFailuresBetweenAFlushAndItsRepairAreExcused(t *testing.T) {
	var b results
	works := false
	s := &stream{dial: func(context.Context, string, string) (net.Conn, error) {
		if !works {
			return nil, errors.New("refused")
		}
		client, server := net.Pipe()
		go func() {
			_, _ = server.Read(make([]byte, 1))
			_, _ = server.Write([]byte("name"))
		}()
		return client, nil
	}}
	request := func(answer bool, wantFailed, wantExcused int) {
		t.Helper()
		works = answer
		s.request(t.Context(), &b)
		if b.total(failed) != wantFailed || b.total(excused) != wantExcused {
			t.Fatalf("%d failed and %d were excused, want %d and %d", b.total(failed), b.total(excused), wantFailed, wantExcused)
		}
	}
	request(false, 1, 0)
	open := s.announceFlush()
	request(true, 1, 0) // the old rules answered, which proves no repair
	open.flushed.Store(true)
	request(false, 1, 1)
	request(true, 1, 1)
	request(false, 2, 1)
	if b.failure() == nil {
		t.Error("the run passes with failed requests")
	}
}
