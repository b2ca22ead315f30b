package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callChain;
import static dev.statestore.hook.Reflection.callForCollection;
import static dev.statestore.hook.Reflection.callMethod;
import static dev.statestore.hook.Reflection.getField;
import static dev.statestore.hook.Reflection.loadEngineClass;
import static dev.statestore.hook.Reflection.loadFlinkClass;

import java.lang.reflect.InvocationTargetException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;

/** Requests one slot for a job on a given TaskManager: a regular slot if one is free, and otherwise a reserve slot. */
final class FlinkSlotRequest {
    /** The ResourceManager with which a TaskManager last registered. */
    static volatile Object resourceManager;

    private final Object slotManager;
    private final Object syncer;
    /** The job's id and, from Flink 2.3, its application's id. */
    private final List<Object> ids = new ArrayList<>();
    private final Object jobMasterAddress;

    private FlinkSlotRequest(Object slotPoolService) throws ReflectiveOperationException {
        slotManager = getField(resourceManager, "slotManager");
        syncer = getField(slotManager, "slotStatusSyncer");
        jobMasterAddress = getField(slotPoolService, "jobManagerAddress");
        ids.add(getField(slotPoolService, "jobId"));
        try {
            ids.add(getField(slotPoolService, "applicationId"));
        } catch (NoSuchFieldException beforeFlink23) {
            // The requests of those versions have no such parameter.
        }
    }

    /** The result is false if the request was rejected. The TaskManager offers an accepted slot to the job. */
    static CompletableFuture<Boolean> send(Object slotPoolService, String worker) throws ReflectiveOperationException {
        // After a failover, TaskManagers can offer their slots to the job before one has registered.
        if (resourceManager == null) {
            return CompletableFuture.completedFuture(false);
        }
        FlinkSlotRequest request = new FlinkSlotRequest(slotPoolService);
        // Null while the ResourceManager is not the leader.
        Executor mainThread = (Executor) getField(request.syncer, "mainThreadExecutor");
        if (mainThread == null) {
            return CompletableFuture.completedFuture(false);
        }
        return CompletableFuture.completedFuture(worker)
                .thenComposeAsync(request::sendToWorker, mainThread)
                .exceptionally(rejection -> false);
    }

    private CompletableFuture<Boolean> sendToWorker(String worker) {
        try {
            Object tracker = getField(slotManager, "taskManagerTracker");
            for (Object info : callForCollection(tracker, "getRegisteredTaskManagers")) {
                if (callChain(info, "getTaskExecutorConnection", "getResourceID").toString().equals(worker)) {
                    Object profile = callMethod(info, "getDefaultSlotResourceProfile");
                    Object available = callMethod(info, "getAvailableResource");
                    Object response = (Boolean) callMethod(available, "allFieldsNoLessThan", profile)
                            ? requestRegularSlot(info, profile)
                            : requestReserveSlot(info, profile);
                    return ((CompletableFuture<?>) response).thenApply(acknowledgement -> true);
                }
            }
        } catch (InvocationTargetException rejection) {
            // Flink throws if the slot manager has stopped, or if the worker's state does not permit the request.
        } catch (ReflectiveOperationException failure) {
            Agent.status.recordError("could not request a slot on " + worker + ": " + failure);
        }
        return CompletableFuture.completedFuture(false);
    }

    private Object requestRegularSlot(Object info, Object profile) throws ReflectiveOperationException {
        Object instanceId = callMethod(info, "getInstanceId");
        return callMethod(syncer, "allocateSlot", listArguments(instanceId, jobMasterAddress, profile));
    }

    private Object requestReserveSlot(Object info, Object defaultProfile) throws ReflectiveOperationException {
        Object resource = loadEngineClass(info, "org.apache.flink.api.common.resources.ExternalResource")
                .getConstructor(String.class, double.class).newInstance(FlinkSlot.RESERVE_RESOURCE, 1.0);
        Object builder =
                callMethod(callMethod(defaultProfile.getClass(), "newBuilder"), "setExtendedResource", resource);
        Object connection = callMethod(info, "getTaskExecutorConnection");
        Object slotId = callMethod(loadFlinkClass(info, "clusterframework.types.SlotID"),
                "getDynamicSlotID", callMethod(connection, "getResourceID"));
        Object allocationId =
                loadFlinkClass(info, "clusterframework.types.AllocationID").getConstructor().newInstance();
        Object[] arguments = listArguments(slotId, allocationId, callMethod(builder, "build"), jobMasterAddress,
                getField(syncer, "resourceManagerId"), getField(syncer, "taskManagerRequestTimeout"));
        return callMethod(callMethod(connection, "getTaskExecutorGateway"), "requestSlot", arguments);
    }

    /** Returns {@code first}, then {@link #ids}, then {@code others}. */
    private Object[] listArguments(Object first, Object... others) {
        List<Object> arguments = new ArrayList<>(ids);
        arguments.add(0, first);
        arguments.addAll(Arrays.asList(others));
        return arguments.toArray();
    }
}
