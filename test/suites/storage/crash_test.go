package storage

import (
	"slices"
	"syscall"
	"testing"

	"keelson/test/harness/csi/loop"
	"keelson/test/harness/lab"
)

const (
	stage     = "NodeStageVolume"
	publish   = "NodePublishVolume"
	expand    = "NodeExpandVolume"
	unpublish = "NodeUnpublishVolume"
	unstage   = "NodeUnstageVolume"
)

func TestKilledAtEachCallOfAVolumesLife(t *testing.T) {
	for at, node := range map[loop.Moment]*lab.Node{loop.Before: node1, loop.After: node2} {
		t.Run(string(at), func(t *testing.T) {
			t.Parallel()
			for _, method := range []string{stage, publish, expand, unpublish, unstage} {
				t.Run(method, func(t *testing.T) { serial(t).killAt(node, method, at) })
			}
		})
	}
}

// killAt kills Keelson while four volumes are in one call. When it returns, a pod wants two of them, and
// the pods of the other two have left the API.
func (f fixture) killAt(node *lab.Node, method string, at loop.Moment) {
	filesystem := files
	if method == expand {
		filesystem = growable
	}
	wanted := []*volume{f.provision(filesystem("wanted-files")), f.provision(device("wanted-device"))}
	deleted := []*volume{f.provision(filesystem("deleted-files")), f.provision(device("deleted-device"))}
	all := slices.Concat(wanted, deleted)
	starting, stopping := method == stage || method == publish, method == unpublish || method == unstage

	var holds []loop.Hold
	for _, v := range all {
		holds = append(holds, f.hold(v, method, at))
		f.use(v, user(v.Claim, node, v))
	}
	for _, v := range all {
		if !starting {
			f.awaitMounted(v)
		}
		if stopping {
			f.deleteUsers(v, 5)
		} else if method == expand {
			f.expand(v)
		}
	}
	for _, h := range holds {
		f.awaitReached(h)
	}

	f.StopAgent(node, syscall.SIGKILL)
	for _, h := range holds {
		f.Must(h.Release())
	}
	for _, v := range deleted {
		f.deleteUsers(v, 0)
	}
	if stopping {
		for _, v := range wanted {
			f.use(v, user(v.Claim+"-again", node, v))
		}
	}
	f.StartAgent(node)

	for _, v := range wanted {
		if pod := f.awaitMounted(v); method == expand {
			f.awaitExpanded(v, pod)
		}
	}
	for _, v := range deleted {
		f.awaitReleased(v)
	}
	f.release(wanted...)
}
