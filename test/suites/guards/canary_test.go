package guards

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"keelson/test/harness/labtest"
)

const (
	secret = "for-the-node-alone"
	// canaryText is a line of a container's log, so that every reader would show it.
	canaryText = "2026-01-01T00:00:00.000000000Z stdout F " + secret + "\n"
)

// A canary is a folder on the node that no pod is given. It holds 0.log and app/0.log,
// so it can stand in for a container's folder of logs, or a pod's.
type canary struct {
	f         *fixture
	dir, file string
	inotify   int
	watched   map[uint32]string
}

func (f *fixture) canary() *canary {
	f.Helper()
	c := &canary{f: f, dir: f.dir + "/canary", file: f.put("canary/0.log", canaryText), watched: map[uint32]string{}}
	inner := f.put("canary/app/0.log", canaryText)
	var err error
	c.inotify, err = unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	f.Must(err)
	f.Cleanup(func() { f.Must(unix.Close(c.inotify)) })
	const changes = unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE | unix.IN_DELETE_SELF | unix.IN_MOVE_SELF
	for path, mask := range map[string]uint32{c.dir: changes, c.dir + "/app": changes, c.file: unix.IN_ACCESS, inner: unix.IN_ACCESS} {
		watch, err := unix.InotifyAddWatch(c.inotify, node.Path(path), mask)
		f.Must(err)
		c.watched[uint32(watch)] = path
	}
	return c
}

// events returns what the kernel has reported since the last call.
func (c *canary) events() (events []string) {
	c.f.Helper()
	buffer := make([]byte, 64<<10)
	size, err := unix.Read(c.inotify, buffer)
	if errors.Is(err, unix.EAGAIN) {
		return nil
	}
	c.f.Must(err)
	for rest := buffer[:size]; len(rest) > 0; {
		watch, mask := binary.NativeEndian.Uint32(rest), binary.NativeEndian.Uint32(rest[4:])
		end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(rest[12:])
		events = append(events, fmt.Sprintf("%s/%s: inotify mask %#x", c.watched[watch], strings.Trim(string(rest[unix.SizeofInotifyEvent:end]), "\x00"), mask))
		rest = rest[end:]
	}
	return events
}

// assertUntouched deletes the test's pods, since cleaning up can follow links too.
// It then checks that nothing has read or changed the canary.
func (c *canary) assertUntouched() {
	c.f.Helper()
	pods := c.f.List()
	for _, pod := range pods {
		c.f.Delete(pod.Name, 1)
	}
	for _, pod := range pods {
		c.f.AwaitGone(pod.Name)
		c.f.Eventually("the folders of pod "+pod.Name+" to go", func() error {
			left := c.f.On(node, fmt.Sprintf("find /var/lib/kubelet/pods /var/log/pods -maxdepth 1 -type d -name '*%s' 2>/dev/null; true", pod.UID))
			return labtest.Want(left == "", "%s", left)
		})
	}
	if events := c.events(); len(events) > 0 {
		c.f.Fatalf("the canary was touched:\n%s", strings.Join(events, "\n"))
	}
	if !strings.Contains(c.f.On(node, "cat "+c.file), secret) || len(c.events()) == 0 {
		c.f.Fatal("the canary does not notice being read")
	}
}

func (c *canary) assertNotIn(what, text string) {
	c.f.Helper()
	if strings.Contains(text, secret) {
		c.f.Errorf("%s shows the canary: %s", what, text)
	}
}
