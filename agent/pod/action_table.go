package pod

import (
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/allocation"
	"keelson/agent/pod/plan"
)

// newActions builds the action for each plan.Kind, and gives it its dependencies. All pods share them.
func newActions(d *Dependencies, allocator *allocation.Allocator, runtimeChanged func(types.UID)) map[plan.Kind]actions.Action {
	runtime := actions.Runtime{RuntimeServiceClient: d.Runtime, CallTimeout: d.CallTimeout}
	events, metrics := actions.Events{EventRecorder: d.Events}, d.Metrics.actions
	sandbox := &actions.SandboxConfig{
		NodeSpec: d.nodeSpec, DNS: d.DNS, Node: d.Node, ClassHandler: d.Cluster.RuntimeHandler,
		Cgroups: d.Cgroups, Volumes: d.Volumes, UserNamespace: d.UserNamespaces.Get,
	}
	container := &actions.ContainerConfig{
		Sandbox: sandbox, Services: d.Cluster.Services, Objects: d.Objects, ReadFile: d.Volumes.ReadFile, Mounts: d.Volumes.Mounts,
		Resources: d.Resources, Claims: d.Claims, PodLogsDir: d.Spec.PodLogsDir,
	}
	exempt := &actions.ExemptFromSocketHook{Runtime: runtime, Hook: d.SocketHook, Events: events}
	removeContainer := &actions.RemoveContainer{Runtime: runtime, Logs: d.Logs, LogLinksDir: d.LogLinksDir}
	removeSandbox := &actions.RemoveSandbox{Runtime: runtime}
	reject := func(uid types.UID, reason, message string) {
		allocator.Evict(uid, allocation.Rejection(reason, message))
	}

	return map[plan.Kind]actions.Action{
		plan.SetCgroup:       &actions.SetCgroup{Cgroups: d.Cgroups, Runtime: runtime, NodeSpec: d.nodeSpec, Events: events},
		plan.Mount:           &actions.Mount{SyncVolumes: d.Volumes.Sync, Events: events, Reject: reject},
		plan.AllocateDevices: &actions.AllocateDevices{Resources: d.Resources, Claims: d.Claims, Events: events, Reject: reject},
		plan.Pull:            &actions.Pull{Images: d.Images, Sandbox: sandbox, Node: d.Node, Events: events, Meter: d.PullMeter},
		plan.RunSandbox:      &actions.RunSandbox{Runtime: runtime, Sandbox: sandbox, Node: d.Node, Cgroups: d.Cgroups, Policy: d.NetworkPolicy, Events: events, Metrics: metrics},
		plan.Start: &actions.Start{
			Runtime: runtime, Config: container, SocketHook: exempt, Policy: d.NetworkPolicy, BeforeStart: d.Resources.Started,
			Events: events, Metrics: metrics, LogLinksDir: d.LogLinksDir, Release: d.Gates.Current, RuntimeChanged: runtimeChanged,
		},
		plan.ExemptFromSocketHook: exempt,
		plan.Resize:               &actions.Resize{Runtime: runtime, NodeSpec: d.nodeSpec, AdjustResources: d.Resources.Adjust},
		plan.PreStop:              &actions.PreStop{Runtime: runtime, Events: events, Release: d.Gates.Current},
		plan.LeaveEndpoints:       &actions.LeaveEndpoints{Endpoints: d.Endpoints, Settle: d.EndpointTimeout / 2},
		plan.Stop:                 &actions.Stop{Runtime: runtime, Events: events},
		plan.StopSandbox:          &actions.StopSandbox{Runtime: runtime, Policy: d.NetworkPolicy, Events: events},
		plan.RemoveContainer:      removeContainer,
		plan.RemoveSandbox:        removeSandbox,
		plan.Release: &actions.Release{
			Cgroups: d.Cgroups, Resources: d.Resources, Allocator: allocator, Claims: d.Claims,
			TearDownVolumes: d.Volumes.TearDown, UserNamespaces: d.UserNamespaces, Objects: d.Objects, Images: d.Images,
		},
		plan.Purge: &actions.Purge{Containers: removeContainer, Sandboxes: removeSandbox, Volumes: d.Volumes, PodLogsDir: d.Spec.PodLogsDir},
	}
}
