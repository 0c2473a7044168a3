package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

const (
	endpointsEach            = 5
	servicePort, backendPort = 80, 8080
	backendRange             = "10.128.0.0/12"
)

// A service is one Service. It has two sets of endpoints, and lists one at a time.
type service struct {
	number  int
	swapped bool
}

func offset(base netip.Addr, by int) netip.Addr {
	ip := base.As4()
	binary.BigEndian.PutUint32(ip[:], binary.BigEndian.Uint32(ip[:])+uint32(by))
	return netip.AddrFrom4(ip)
}

func (s service) name() string { return fmt.Sprint("service-", s.number) }

func (s service) address() netip.AddrPort {
	return netip.AddrPortFrom(offset(netip.MustParseAddr("10.96.1.0"), s.number), servicePort)
}

func (s service) other() service { return service{s.number, !s.swapped} }

func (s service) endpoints() []netip.Addr {
	first := 16*s.number + 1
	if s.swapped {
		first += endpointsEach
	}
	var all []netip.Addr
	for i := range endpointsEach {
		all = append(all, offset(netip.MustParsePrefix(backendRange).Addr(), first+i))
	}
	return all
}

// check says if a reply is from a backend that the Service does not list.
func (s service) check(r reply) error {
	if !slices.Contains(s.endpoints(), r.From) {
		return fmt.Errorf("%s answered for %s, whose endpoints are %v", r.From, s.name(), s.endpoints())
	}
	return nil
}

// A catalog is the Services in the API.
type catalog struct {
	api         kubernetes.Interface
	backendNode string
	all         []service
}

func (c *catalog) slice(s service) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: s.name(), Labels: map[string]string{discoveryv1.LabelServiceName: s.name()}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: new("http"), Protocol: new(v1.ProtocolTCP), Port: new(int32(backendPort))}},
	}
	for _, ip := range s.endpoints() {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{ip.String()}, NodeName: &c.backendNode,
			Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
		})
	}
	return slice
}

// grow adds Services until there are size.
func (c *catalog) grow(ctx context.Context, size int) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(32)
	for len(c.all) < size {
		s := service{number: len(c.all)}
		c.all = append(c.all, s)
		group.Go(func() error {
			_, err := c.api.CoreV1().Services(metav1.NamespaceDefault).Create(ctx, &v1.Service{
				ObjectMeta: metav1.ObjectMeta{Name: s.name()},
				Spec:       v1.ServiceSpec{ClusterIP: s.address().Addr().String(), Ports: []v1.ServicePort{{Name: "http", Port: servicePort}}},
			}, metav1.CreateOptions{})
			if err == nil {
				_, err = c.api.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Create(ctx, c.slice(s), metav1.CreateOptions{})
			}
			return err
		})
	}
	return group.Wait()
}

// swap gives a Service its other endpoints, in one write.
func (c *catalog) swap(ctx context.Context, s service) error {
	_, err := c.api.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Update(ctx, c.slice(s.other()), metav1.UpdateOptions{})
	if err == nil {
		c.all[s.number] = s.other()
	}
	return err
}

// spread returns count Services at even steps from the first to the last, with repeats if there are fewer.
func (c *catalog) spread(count int) []service {
	var some []service
	for i := range count {
		some = append(some, c.all[i*(len(c.all)-1)/(count-1)])
	}
	return some
}
