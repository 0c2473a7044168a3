package main

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	// Each namespace has one policy for each of its apps.
	apps        = 10
	waitTimeout = 5 * time.Minute
)

// A rig is the cluster. In its namespace "default", the pod "server" runs on the node, and the pod "client" has the hub's address.
type rig struct {
	*lab.Cluster
	node *lab.Node
	size
	server string
}

func policy(namespace, app, peer string, port int32) *networkingv1.NetworkPolicy {
	selector := func(key, value string) *metav1.LabelSelector {
		return &metav1.LabelSelector{MatchLabels: map[string]string{key: value}}
	}
	return &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: app}, Spec: networkingv1.NetworkPolicySpec{
		PodSelector: *selector("app", app),
		Ingress: []networkingv1.NetworkPolicyIngressRule{{
			From:  []networkingv1.NetworkPolicyPeer{{PodSelector: selector("app", peer)}, {NamespaceSelector: selector("team", "a"), PodSelector: selector("app", app)}},
			Ports: []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromInt32(port))}},
		}},
	}}
}

func (r *rig) populate(ctx context.Context) error {
	if err := labtest.PushPeer(ctx, r.Cluster); err != nil {
		return err
	}
	core, namespaces := r.Client.CoreV1(), (r.policies+apps-1)/apps
	// Without its Node, a pod is deleted.
	if _, err := core.Nodes().Create(ctx, &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "elsewhere"}}, metav1.CreateOptions{}); err != nil {
		return err
	}
	place := func(i int) (namespace, app string) {
		return fmt.Sprint("n", i%namespaces), fmt.Sprint("a", i/namespaces%apps)
	}
	err := each(namespaces, func(i int) error {
		name, _ := place(i)
		namespace := &v1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"team": string(rune('a' + i%10))}}}
		if _, err := core.Namespaces().Create(ctx, namespace, metav1.CreateOptions{}); err != nil {
			return err
		}
		return poll(ctx, func() bool {
			_, err := core.ServiceAccounts(name).Get(ctx, "default", metav1.GetOptions{})
			return err == nil
		})
	})
	if err != nil {
		return err
	}
	create := func(p *networkingv1.NetworkPolicy) error {
		_, err := r.Client.NetworkingV1().NetworkPolicies(p.Namespace).Create(ctx, p, metav1.CreateOptions{})
		return err
	}
	for _, step := range []func() error{
		func() error {
			return each(r.policies, func(i int) error {
				namespace, app := place(i)
				_, peer := place(i + namespaces)
				return create(policy(namespace, app, peer, labtest.PeerPort))
			})
		},
		func() error {
			return each(r.pods, func(i int) error {
				namespace, app := place(i)
				_, err := r.addPod(ctx, namespace, fmt.Sprint("remote-", i), app, fmt.Sprintf("10.128.%d.%d", i/250, i%250+1))
				return err
			})
		},
		func() error {
			return each(r.local-1, func(i int) error {
				namespace, app := place(i)
				_, err := r.addPod(ctx, namespace, fmt.Sprint("local-", i), app, "")
				return err
			})
		},
		func() error { return create(policy("default", "server", "client", labtest.PeerPort)) },
		func() error {
			_, err := r.addPod(ctx, "default", "client", "client", r.Hub.IP)
			return err
		},
	} {
		if err := step(); err != nil {
			return err
		}
	}
	address, err := r.addPod(ctx, "default", "server", "server", "")
	r.server = fmt.Sprint(address, ":", labtest.PeerPort)
	return err
}

// addPod returns the pod's address. Given none, it runs the pod on the node.
func (r *rig) addPod(ctx context.Context, namespace, name, app, address string) (string, error) {
	pod := labtest.NewPod(name, r.node, v1.Container{Name: "app", Image: labtest.PeerImage, Args: []string{"serve"}})
	pod.Labels, pod.Spec.Tolerations = map[string]string{"app": app, "pod-template-hash": "5d8f7c9b6"}, []v1.Toleration{{Operator: v1.TolerationOpExists}}
	if address != "" {
		pod.Spec.NodeName = "elsewhere"
	}
	pods := r.Client.CoreV1().Pods(namespace)
	pod, err := pods.Create(ctx, pod, metav1.CreateOptions{})
	if err != nil {
		return "", err
	} else if address != "" {
		pod.Status.Phase, pod.Status.PodIP, pod.Status.PodIPs = v1.PodRunning, address, []v1.PodIP{{IP: address}}
		_, err = pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{})
		return address, err
	}
	err = poll(ctx, func() bool {
		pod, err := pods.Get(ctx, name, metav1.GetOptions{})
		if err == nil {
			address = pod.Status.PodIP
		}
		return err == nil && labtest.IsReady(pod)
	})
	return address, err
}

func each(count int, do func(int) error) error {
	var group errgroup.Group
	group.SetLimit(16)
	for i := range count {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

func poll(ctx context.Context, met func() bool) error {
	return wait.PollUntilContextTimeout(ctx, labtest.Poll, waitTimeout, true, func(context.Context) (bool, error) { return met(), nil })
}
