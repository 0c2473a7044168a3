// Package pod runs the pods on the node. A Pool keeps one worker for each pod, as stock's pod workers do.
//
// A worker sleeps until something wakes it, and then syncs its pod once:
//
//  1. It reads the pod from the runtime and the probes, into a plan.State.
//  2. Package plan computes the actions that should be running.
//  3. Package status computes the PodStatus, and package publisher writes it.
//  4. The dispatcher starts and cancels the actions, which are in package actions.
//
// Every call that changes a container, a sandbox, a volume or a cgroup is such an action. Beside them a
// worker only asks package allocation for admission, has running containers probed and monitored, records
// events, and keeps its checkpoints and the files of package poddir. Package plan defines the word "instance".
package pod
