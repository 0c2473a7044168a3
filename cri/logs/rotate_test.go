package logs

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A container is a runtime with one container, which prints numbered lines.
type container struct {
	path string

	mu     sync.Mutex
	file   *os.File
	lines  int
	exited bool
}

func newContainer(t *testing.T) *container {
	c := &container{path: newLog(t, "")}
	must(t, reopen(t.Context(), c, "c1"))
	t.Cleanup(func() { _ = c.file.Close() })
	return c
}

func (c *container) ContainerStatus(context.Context, *rt.ContainerStatusRequest, ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := &rt.ContainerStatus{LogPath: c.path, State: rt.ContainerState_CONTAINER_RUNNING}
	if c.exited {
		status.State = rt.ContainerState_CONTAINER_EXITED
	}
	return &rt.ContainerStatusResponse{Status: status}, nil
}

func (c *container) ReopenContainerLog(context.Context, *rt.ReopenContainerLogRequest, ...grpc.CallOption) (*rt.ReopenContainerLogResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.exited {
		return nil, errors.New("container is not running")
	}
	_ = c.file.Close()
	var err error
	c.file, err = os.OpenFile(c.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640)
	return &rt.ReopenContainerLogResponse{}, err
}

func (c *container) record() string {
	c.lines++
	return fmt.Sprintf("%s stdout F %d\n", time.Unix(1e9, int64(c.lines)).UTC().Format(timeLayout), c.lines)
}

func (c *container) print(t *testing.T, lines int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var text strings.Builder
	for range lines {
		text.WriteString(c.record())
	}
	_, err := c.file.WriteString(text.String())
	must(t, err)
}

func (c *container) exit() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.exited = true
}

func (c *container) files(t *testing.T) []string {
	names, err := filepath.Glob(c.path + "*")
	must(t, err)
	return names
}

// follow returns a function that checks that a follower's next lines are
// numbered up to last, and the follower's output.
func follow(t *testing.T, c *container, reader *Reader) (upTo func(last int), rest io.Reader) {
	log, err := reader.Open(t.Context(), "c1")
	must(t, err)
	in, out := io.Pipe()
	go func() {
		defer log.Close()
		_ = out.CloseWithError(log.Copy(t.Context(), out, Options{Follow: true}))
	}()
	t.Cleanup(func() { _ = in.Close() })
	lines, seen := bufio.NewReader(in), 0
	return func(last int) {
		t.Helper()
		for seen < last {
			seen++
			if line, err := lines.ReadString('\n'); line != fmt.Sprintln(seen) {
				t.Fatalf("line %d is %q, %v", seen, line, err)
			}
		}
	}, lines
}

func wantEnd(t *testing.T, r io.Reader) {
	t.Helper()
	if extra, err := io.ReadAll(r); len(extra) > 0 || err != nil {
		t.Fatalf("after the last line: %q, %v", extra, err)
	}
}

func TestFollowerLosesAndRepeatsNothingAcrossRotations(t *testing.T) {
	c := newContainer(t)
	reader := NewReader(c)
	go func() { _ = reader.Run(t.Context()) }()
	upTo, rest := follow(t, c, reader)
	// The follower waits on its pipe, and so falls behind into compressed files.
	for _, rotations := range []int{0, 1, 4} {
		c.print(t, 2000)
		for range rotations {
			must(t, rotate(t.Context(), c, "c1", c.path, 10))
			must(t, compressOld(c.path))
			c.print(t, 2000)
		}
		upTo(c.lines)
	}
	c.print(t, 1)
	c.exit()
	upTo(c.lines)
	wantEnd(t, rest)
}

func TestFollowerWaitsForTheRuntimeToFlushTheOldFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newContainer(t)
		old, err := os.OpenFile(c.path, os.O_WRONLY|os.O_APPEND, 0)
		must(t, err)
		defer func() { _ = old.Close() }()
		c.print(t, 1)
		upTo, rest := follow(t, c, NewReader(c))
		upTo(1)
		synctest.Wait()
		late := c.record()
		must(t, rotate(t.Context(), c, "c1", c.path, 5))
		c.print(t, 1)
		time.Sleep(minStatusInterval + flushTime/2)
		_, err = old.WriteString(late)
		must(t, err)
		upTo(3)
		c.exit()
		wantEnd(t, rest)
	})
}

func TestNotifierFiresOnceForAWrite(t *testing.T) {
	c := newContainer(t)
	var n notifier
	go n.run(t.Context())
	fired := make(chan struct{})
	for armed := false; !armed; time.Sleep(time.Millisecond) {
		_, armed = n.onLogChange(c.path, func() { close(fired) })
	}
	c.print(t, 1)
	c.print(t, 1)
	<-fired
}

func TestRotationKeepsStocksFiles(t *testing.T) {
	c := newContainer(t)
	for range 6 {
		c.print(t, 1)
		must(t, rotate(t.Context(), c, "c1", c.path, 4))
		must(t, compressOld(c.path))
	}
	files := c.files(t)
	patterns := []string{"0.log", "0.log.????????-??????.gz", "0.log.????????-??????.gz", "0.log.????????-??????"}
	if len(files) != len(patterns) {
		t.Fatalf("files = %q", files)
	}
	for i, pattern := range patterns {
		if ok, _ := filepath.Match(pattern, filepath.Base(files[i])); !ok {
			t.Errorf("%s does not match %s", files[i], pattern)
		}
	}
	if got, err := Tail(files[3], 9, 99); got != "6\n" {
		t.Errorf("the newest rotated log holds %q, %v", got, err)
	}
}

func TestLogOfAContainerThatJustEndedStaysInPlace(t *testing.T) {
	c := newContainer(t)
	c.print(t, 1)
	c.exit()
	if err := rotate(t.Context(), c, "c1", c.path, 5); err == nil {
		t.Error("no error")
	}
	if got, err := Tail(c.path, 9, 99); got != "1\n" {
		t.Errorf("the log holds %q, %v", got, err)
	}
}

func TestFastLoggerStaysNearItsCap(t *testing.T) {
	// The notifier's read would hold the fake clock, so the test drives the rotator's steps.
	synctest.Test(t, func(t *testing.T) {
		const maxSize = 100 << 10
		c := newContainer(t)
		r := NewRotator(c, maxSize, 3, 10*time.Second)
		r.Track("c1", c.path)
		for range 1000 {
			c.print(t, 20) // About nine full files a second.
			time.Sleep(time.Millisecond)
			for _, log := range r.takeDue() {
				if delay, full := r.measure(log); full {
					r.rotate(t.Context(), log, delay)
				} else {
					r.release(log, delay)
				}
			}
			info, err := os.Stat(c.path)
			must(t, err)
			if info.Size() > maxSize*5/4 {
				t.Fatalf("the log has %d bytes", info.Size())
			}
		}
		if files := c.files(t); len(files) != 3 {
			t.Errorf("files = %q", files)
		}
	})
}

func TestIdleTimeDoesNotLowerTheRateOfABurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newContainer(t)
		r := NewRotator(c, 100<<10, 3, 10*time.Second)
		r.Track("c1", c.path)
		time.Sleep(resyncInterval)
		r.markChanged(r.logs["c1"])
		c.print(t, 1500) // Two thirds of the file.
		time.Sleep(pollInterval)
		if delay, full := r.measure(r.logs["c1"]); full || delay > pollInterval/2 {
			t.Errorf("the next look is in %s, when the log will be full (it is now: %t)", delay, full)
		}
	})
}

func TestQuietLogIsRotatedWithoutWaitingForTheInterval(t *testing.T) {
	c := newContainer(t)
	r := NewRotator(c, 100, 5, 1000*time.Hour)
	done := make(chan error)
	ctx, cancel := context.WithCancel(t.Context())
	go func() { done <- r.Run(ctx) }()
	r.Track("c1", c.path)
	for next := time.Now(); time.Until(next) <= pollInterval; next, _ = r.nextDue() {
		time.Sleep(time.Millisecond)
	}
	c.print(t, 10)
	for len(c.files(t)) < 2 {
		time.Sleep(time.Millisecond)
	}
	cancel()
	must(t, <-done)
}

func TestOnlyAnIdleLogIsWatchedWithInotify(t *testing.T) {
	// The notifier is opened outside the bubble, where its read does not hold the fake clock.
	changes := &notifier{}
	must(t, changes.Open(func(*func()) {}))
	defer changes.Close()
	synctest.Test(t, func(t *testing.T) {
		c := newContainer(t)
		r := NewRotator(c, 1<<20, 5, 10*time.Second)
		r.changes = changes
		r.Track("c1", c.path)
		c.print(t, 1)
		for i, want := range []time.Duration{pollInterval, pollInterval, resyncInterval} {
			time.Sleep(idleAfter / 2)
			if delay, _ := r.measure(r.logs["c1"]); delay != want {
				t.Errorf("look %d: the next is in %s, want %s", i, delay, want)
			}
		}
	})
}

func TestDeletedLogIsRecreated(t *testing.T) {
	c := newContainer(t)
	must(t, os.Remove(c.path))
	r := NewRotator(c, 100, 5, time.Second)
	r.Track("c1", c.path)
	delay, full := r.measure(r.logs["c1"])
	if !full {
		t.Fatal("the missing log went unnoticed")
	}
	r.rotate(t.Context(), r.logs["c1"], delay)
	if files := c.files(t); len(files) != 1 || files[0] != c.path {
		t.Errorf("files = %q", files)
	}
}
