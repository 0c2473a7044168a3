package probes

import (
	"bytes"
	"context"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// verboseRuntime is a runtime whose commands print 2 MiB. The command "false" fails.
type verboseRuntime struct {
	rt.UnimplementedRuntimeServiceServer
}

func (verboseRuntime) ExecSync(_ context.Context, r *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
	reply := &rt.ExecSyncResponse{Stdout: bytes.Repeat([]byte("o"), 1<<20), Stderr: bytes.Repeat([]byte("e"), 1<<20)}
	if r.Cmd[0] == "false" {
		reply.ExitCode = -1
	}
	return reply, nil
}

// replyRecorder notes the most output that a call has kept, and whether two calls that took it all overlapped.
type replyRecorder struct {
	Runtime
	large, kept atomic.Int64
	overlapped  atomic.Bool
}

func (m *replyRecorder) ExecSync(ctx context.Context, r *rt.ExecSyncRequest, options ...grpc.CallOption) (*rt.ExecSyncResponse, error) {
	if _, capped := options[len(options)-1].(grpc.MaxRecvMsgSizeCallOption); !capped {
		if m.large.Add(1) > 1 {
			m.overlapped.Store(true)
		}
		defer m.large.Add(-1)
	}
	reply, err := m.Runtime.ExecSync(ctx, r, options...)
	if err == nil {
		m.kept.Store(int64(len(reply.Stdout) + len(reply.Stderr)))
	}
	return reply, err
}

func TestProbesWithLargeRepliesKeepTheirOutcomesAndRunOneAtATime(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	rt.RegisterRuntimeServiceServer(server, verboseRuntime{})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	connection, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = connection.Close() }()

	runtime := &replyRecorder{Runtime: rt.NewRuntimeServiceClient(connection)}
	scheduler, commands := New(runtime, nil), []string{"true", "false", "true", "false"}
	var targets []Target
	for i := range commands {
		targets = append(targets, Target{Container: &v1.Container{}, ContainerID: strings.Repeat("c", i+1)})
	}
	scheduler.Sync("pod", targets, false, nil)
	var probing sync.WaitGroup
	for i, command := range commands {
		probing.Go(func() {
			want := checkResult{outcome: succeeded}
			if command == "false" {
				want = checkResult{failed, strings.Repeat("o", maxOutput)}
			}
			got := checkExec(t.Context(), runtime, scheduler.pods["pod"][i].target, &v1.ExecAction{Command: []string{command}}, time.Minute)
			if got != want {
				t.Errorf("%s: outcome %d with %d bytes: %.100s", command, got.outcome, len(got.detail), got.detail)
			}
		})
	}
	probing.Wait()
	if runtime.overlapped.Load() || runtime.kept.Load() != 2*maxOutput {
		t.Errorf("large replies overlapped: %t; a reply kept %d bytes", runtime.overlapped.Load(), runtime.kept.Load())
	}
}

func TestALargeReplyThatIsCutShortIsNoSuccess(t *testing.T) {
	whole, err := proto.Marshal(&rt.ExecSyncResponse{Stdout: make([]byte, 3*maxOutput), ExitCode: 1})
	if err != nil {
		t.Fatal(err)
	}
	for _, length := range []int{2 * maxOutput, len(whole) - 1} {
		if (truncatingCodec{}).Unmarshal(mem.BufferSlice{mem.SliceBuffer(whole[:length])}, &rt.ExecSyncResponse{}) == nil {
			t.Errorf("%d of %d bytes were taken for a reply", length, len(whole))
		}
	}
}
