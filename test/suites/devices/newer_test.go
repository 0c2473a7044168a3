package devices

import (
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/test/harness/labtest"
)

func hasHealth(name v1.ResourceName, health v1.ResourceHealthStatus) func(*v1.Pod) bool {
	return func(pod *v1.Pod) bool {
		all := labtest.StatusOf(pod, "app").AllocatedResourcesStatus
		return len(all) == 1 && all[0].Name == name && len(all[0].Resources) == 1 && all[0].Resources[0].Health == health
	}
}

func TestExtendedResourcesAndHealthOutlastARestartAndAHandOver(t *testing.T) {
	if labtest.Minor(t, cluster) < 36 {
		t.Skip("set KUBERNETES_VERSION to 1.36 or later")
	}
	f := begin(t)
	f.kill(driver) // a new one publishes its ResourceSlices at once
	f.start(driver)
	app := labtest.Shell("app", report)
	app.Resources.Limits = v1.ResourceList{"deviceclass.resource.kubernetes.io/test": resource.MustParse("1")}
	extended := labtest.NewPod("extended", f.node, app)
	extended.Spec.NodeName = ""
	extended, claim, device := f.Start(extended), f.Start(f.claimPod("claim", f.createClaim())), f.Start(f.devicePod("device", 1))
	made := extended.Status.ExtendedResourceClaimStatus
	given := strings.ReplaceAll("claim_"+made.ResourceClaimName+"_"+made.RequestMappings[0].RequestName+"=true", "-", "_")
	f.awaitGiven(extended, given)
	f.Await(claim.Name, "shows that its driver reports no health", hasHealth("claim:entry", v1.ResourceHealthStatusUnknown))
	device = f.Await(device.Name, "shows a healthy device", hasHealth(resourceName, v1.ResourceHealthStatusHealthy))
	listed := []string{"device Dev-1", listedClaim, "extended " + made.ResourceClaimName + " " + driverName}

	f.StopAgent(f.node, syscall.SIGKILL)
	f.kill(plugin)
	f.Must(f.node.Start(f.Ctx, keelson()))
	f.awaitListed(listed...)
	f.Settle(f.node)
	if after := f.Get(device.Name); after.ResourceVersion != device.ResourceVersion {
		t.Errorf("the restart changed the pod's status to %+v", after.Status)
	}

	f.start(plugin)
	f.awaitAllocatable(2)
	f.handOver(stock(), listed...)
	f.handOver(keelson(), listed...)
	f.assertRunning(extended, claim, device)
	f.crash(extended)
	f.awaitGiven(f.Await(extended.Name, "has restarted", labtest.Restarted("app", 1)), given)
}
